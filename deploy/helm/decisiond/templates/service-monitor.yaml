{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "decisiond.name" . }}
  labels: {{- merge (include "decisiond.release" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "decisiond.release" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: NotIn, values: [proxy]}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ .Values.keysSecret | quote }}, key: DECISIOND_METRICS_KEY}
      relabelings:
        - {action: replace, targetLabel: job, replacement: decisiond}
        # A front and its backend both count a request. The dashboards and rules tell them apart by this.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: component
{{- end }}
