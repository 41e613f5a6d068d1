{{/* These take a dict with `root`, and a part's `name`, `component` and `pods`. */}}

{{- define "decisiond.release" -}}
app.kubernetes.io/name: decisiond
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "decisiond.selector" -}}
{{ include "decisiond.release" .root }}
app.kubernetes.io/component: {{ .component }}
decisiond/deployment: {{ .name }}
{{- end }}

{{- define "decisiond.metadata" -}}
name: {{ .name }}
labels:
  {{- include "decisiond.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{- define "decisiond.rollout" -}}
{{- if not (dig "autoscaling" "enabled" false .pods) -}}
replicas: {{ .pods.replicas }}
{{ end -}}
strategy:
  rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
# The proxy must find a new backend before an old one leaves, and CoreDNS may keep an answer for 30 s.
minReadySeconds: {{ ternary 35 5 (eq .component "backend") }}
selector:
  matchLabels: {{- include "decisiond.selector" . | nindent 4 }}
{{- end }}

{{- define "decisiond.pod" -}}
automountServiceAccountToken: false
# A Service's variables, such as DECISIOND_PORT, would read like settings.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .root.Values.unlistSeconds (include "decisiond.timeout" .root) 15 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "decisiond.selector" . | nindent 8 }}
{{- range $field, $value := merge (pick .pods "nodeSelector" "tolerations" "affinity" "runtimeClassName") (dict "imagePullSecrets" .root.Values.images.pullSecrets) }}
{{- with $value }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{- define "decisiond.container" -}}
imagePullPolicy: {{ .root.Values.images.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "decisiond.serving" -}}
ports:
  - {name: http, containerPort: {{ .root.Values.port }}}
lifecycle:
  preStop:
    sleep: {seconds: {{ .root.Values.unlistSeconds }}}
livenessProbe:
  httpGet: {path: /livez, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{- define "decisiond.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "decisiond.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "decisiond.selector" . | nindent 6 }}
{{- end }}
