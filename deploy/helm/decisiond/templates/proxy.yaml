{{- if eq .Values.layout "large" }}
{{- $part := dict "root" . "name" (printf "%s-proxy" (include "decisiond.name" .)) "component" "proxy" "pods" .Values.proxy }}
{{- $haproxy := include "decisiond.haproxy" . }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "decisiond.metadata" $part | nindent 2 }}
data:
  haproxy.cfg: | {{- $haproxy | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "decisiond.metadata" $part | nindent 2 }}
spec:
  {{- include "decisiond.rollout" $part | nindent 2 }}
  template:
    metadata:
      labels: {{- include "decisiond.selector" $part | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $haproxy }}
    spec:
      {{- include "decisiond.pod" $part | nindent 6 }}
      containers:
        # The image stops with SIGUSR1, on which HAProxy finishes the requests that it has.
        - name: haproxy
          image: {{ .Values.images.proxy | quote }}
          {{- include "decisiond.container" $part | nindent 10 }}
          args: [haproxy, -f, /etc/haproxy/haproxy.cfg]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          {{- include "decisiond.serving" $part | nindent 10 }}
          readinessProbe:
            httpGet: {path: /livez, port: http}
            # By then it has looked the backends up.
            initialDelaySeconds: 5
            periodSeconds: 2
          resources: {{- toYaml .Values.proxy.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ $part.name }}}
---
{{ include "decisiond.disruptionBudget" $part }}
---
apiVersion: v1
kind: Service
metadata: {{- include "decisiond.metadata" $part | nindent 2 }}
spec:
  selector: {{- include "decisiond.selector" $part | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.port }}, targetPort: http}
{{- end }}
