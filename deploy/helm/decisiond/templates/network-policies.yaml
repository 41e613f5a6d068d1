{{- if .Values.networkPolicy.enabled }}
{{- $release := include "decisiond.release" . | fromYaml }}
{{- $peers := dict }}
{{- range list "front" "proxy" }}
{{- $labels := merge (dict "app.kubernetes.io/component" .) $release }}
{{- $_ := set $peers . (list (dict "podSelector" (dict "matchLabels" $labels))) }}
{{- end }}
{{- $scrapers := .Values.networkPolicy.scrapers }}
{{- $public := concat .Values.networkPolicy.callers $scrapers }}
{{- $large := dict "front" $public "proxy" $peers.front "backend" (concat $peers.proxy $scrapers) }}
{{- range $component, $allowed := ternary $large (dict "gateway" $public) (eq .Values.layout "large") }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "decisiond.name" $ }}-{{ $component }}
  labels: {{- toYaml $release | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- toYaml $release | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- toYaml $allowed | nindent 8 }}
      ports:
        - port: http
{{- end }}
{{- end }}
