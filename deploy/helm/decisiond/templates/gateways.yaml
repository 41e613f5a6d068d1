{{- range include "decisiond.gateways" . | fromJsonArray }}
{{- $part := merge (dict "root" $) . }}
{{- $holdsModels := ne .component "front" }}
{{- $image := ternary $.Values.images.cuda $.Values.images.cpu (gt (int .pods.gpus) 0) }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "decisiond.metadata" $part | nindent 2 }}
data:
  config.yaml: | {{- toYaml .config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "decisiond.metadata" $part | nindent 2 }}
spec:
  {{- include "decisiond.rollout" $part | nindent 2 }}
  # The download comes before the load.
  progressDeadlineSeconds: {{ add 1800 (.pods.startupSeconds | default 60 | int) }}
  template:
    metadata:
      labels: {{- include "decisiond.selector" $part | nindent 8 }}
      annotations:
        # The rest of the configuration is reloaded in place.
        checksum/fixed-at-start: {{ pick .config "log_format" "store" | toJson | sha256sum }}
    spec:
      {{- include "decisiond.pod" $part | nindent 6 }}
      {{- $mounts := concat (list (dict "name" "config" "mountPath" "/etc/decisiond" "readOnly" true) (dict "name" "cache" "mountPath" "/cache") (dict "name" "tmp" "mountPath" "/tmp")) (.pods.volumeMounts | default list) }}
      {{- $hub := list (dict "name" "HF_HOME" "value" "/cache") (dict "name" "XDG_CACHE_HOME" "value" "/cache") (dict "name" "HF_TOKEN" "valueFrom" (dict "secretKeyRef" (dict "name" $.Values.keysSecret "key" "HF_TOKEN" "optional" true))) }}
      {{- if $holdsModels }}
      initContainers:
        - name: pull
          image: {{ $image | quote }}
          {{- include "decisiond.container" $part | nindent 10 }}
          args: [pull, --config, /etc/decisiond/config.yaml]
          env: {{- toYaml $hub | nindent 12 }}
          resources: {{- toYaml .pods.resources | nindent 12 }}
          volumeMounts: {{- toYaml $mounts | nindent 12 }}
      {{- end }}
      containers:
        - name: decisiond
          image: {{ $image | quote }}
          {{- include "decisiond.container" $part | nindent 10 }}
          args: [serve, --config, /etc/decisiond/config.yaml]
          env:
            {{- if $holdsModels }}{{ toYaml $hub | nindent 12 }}{{ end }}
            {{- range include "decisiond.keyVariables" .config | fromJsonArray }}
            - name: {{ . | quote }}
              valueFrom:
                secretKeyRef: {name: {{ $.Values.keysSecret | quote }}, key: {{ . | quote }}}
            {{- end }}
          {{- include "decisiond.serving" $part | nindent 10 }}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (.pods.startupSeconds | default 60 | int) 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          {{- $resources := deepCopy .pods.resources }}
          {{- with .pods.gpus }}{{ $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" .)) }}{{ end }}
          {{- /* Without a limit, each pod's workers would start a thread for every core of the node. */}}
          {{- if and $holdsModels (not .pods.gpus) }}
          {{- with dig "requests" "cpu" "" $resources }}{{ $resources = merge $resources (dict "limits" (dict "cpu" .)) }}{{ end }}
          {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          volumeMounts: {{- toYaml $mounts | nindent 12 }}
      volumes:
        - name: config
          configMap: {name: {{ .name }}}
        - name: cache
          {{- with .pods.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ . | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- with .pods.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
{{ include "decisiond.disruptionBudget" $part }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $isBackend := eq .component "backend" }}
  {{- /* Callers keep one name whatever the layout. */}}
  {{- include "decisiond.metadata" (merge (dict "name" (ternary .name (include "decisiond.name" $) $isBackend)) $part) | nindent 2 }}
spec:
  {{- if $isBackend }}
  # The proxy chooses among the pods.
  clusterIP: None
  {{- else }}
  type: {{ $.Values.serviceType }}
  {{- end }}
  selector: {{- include "decisiond.selector" $part | nindent 4 }}
  ports:
    - {name: http, port: {{ $.Values.port }}, targetPort: http}
{{- if .pods.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "decisiond.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .name }}}
  minReplicas: {{ .pods.replicas }}
  maxReplicas: {{ .pods.autoscaling.maxReplicas }}
  metrics:
    {{- if $holdsModels }}
    - type: Pods
      pods:
        metric: {name: decisiond_queue_tokens}
        target: {type: AverageValue, averageValue: {{ int .pods.autoscaling.queuedTokens | quote }}}
    {{- else }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .pods.autoscaling.cpuPercent }}}
    {{- end }}
  behavior:
    # A new pod takes minutes to load, and the queue stays long meanwhile.
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
{{- end }}
{{- end }}
