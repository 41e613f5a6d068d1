{{/* Short enough that a part's name can follow it. */}}
{{- define "decisiond.name" -}}
{{- $name := ternary .Release.Name (printf "%s-decisiond" .Release.Name) (contains "decisiond" .Release.Name) -}}
{{- if gt (len $name) 28 }}{{ $name = printf "%s-%s" (trunc 21 $name | trimSuffix "-") (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end }}

{{/* A model's name may be any text. The hash keeps two that read alike apart. */}}
{{- define "decisiond.slug" -}}
{{- $slug := regexReplaceAll "[^a-z0-9]+" (lower .) "-" | trunc 20 | trimAll "-" -}}
{{- if eq $slug . }}{{ $slug }}{{ else }}{{ printf "%s-%s" $slug (sha256sum . | trunc 6) | trimPrefix "-" }}{{ end -}}
{{- end }}

{{/* The longest that any request may take. */}}
{{- define "decisiond.timeout" -}}
{{- $seconds := .Values.config.request_timeout_s | default 120 -}}
{{- range .Values.config.routes }}{{ $seconds = maxf $seconds (.timeout_s | default 0) }}{{ end -}}
{{- ceil $seconds | int -}}
{{- end }}

{{- define "decisiond.checks" -}}
{{- $config := .Values.config -}}
{{- if not $config.models }}{{ fail "config.models is empty; name a model, as in deploy/helm/examples" }}{{ end -}}
{{- $isShared := dig "store" "url" "" $config -}}
{{- range $name, $tenant := $config.tenants -}}
  {{- if and $tenant.budget (not $isShared) -}}
    {{- fail (printf "tenant %s has a budget, and a pod forgets its spend; set config.store.url to a Valkey" $name) -}}
  {{- end -}}
  {{- if and (eq $.Values.layout "large") (or $tenant.requests_per_minute $tenant.tokens_per_minute) (not $isShared) -}}
    {{- fail (printf "tenant %s has a rate limit for the fronts to share; set config.store.url to a Valkey" $name) -}}
  {{- end -}}
{{- end -}}
{{- range $name, $_ := .Values.workersByModel -}}
  {{- if or (ne $.Values.layout "large") (not (dig $name "source" "" $config.models)) -}}
    {{- fail (printf "workersByModel has %s, but is only for the local models of the large layout" $name) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/*
Each Deployment of gateways, as JSON: its name, component, settings (`pods`) and decisiond configuration.
*/}}
{{- define "decisiond.gateways" -}}
{{- include "decisiond.checks" . -}}
{{- $name := include "decisiond.name" . -}}
{{- $listen := dict "host" "0.0.0.0" "port" .Values.port -}}
{{- $config := merge (deepCopy .Values.config) $listen (dict "log_format" "json") -}}
{{- $gateways := list -}}
{{- if eq .Values.layout "small" -}}
  {{- range $config.models -}}
    {{- if and .source $.Values.workers.gpus (not .devices) }}{{ $_ := set . "devices" (until (int $.Values.workers.gpus)) }}{{ end -}}
  {{- end -}}
  {{- $gateways = list (dict "name" $name "component" "gateway" "pods" .Values.workers "config" $config) -}}
{{- else -}}
  {{- range $model, $settings := .Values.config.models -}}
    {{- if $settings.source -}}
      {{- $slug := include "decisiond.slug" $model -}}
      {{- $pods := mergeOverwrite (deepCopy $.Values.workers) (deepCopy (dig $model dict $.Values.workersByModel)) -}}
      {{- $held := deepCopy $settings -}}
      {{- if and $pods.gpus (not $held.devices) }}{{ $_ := set $held "devices" (until (int $pods.gpus)) }}{{ end -}}
      {{- $backend := merge (dict
            "models" (dict $model $held)
            "tenants" (dict "front" (dict "api_key_env" "DECISIOND_FRONT_KEY" "front" true))
            "request_timeout_s" (include "decisiond.timeout" $ | int))
          $listen (pick $config "log_format" "answer_cache") -}}
      {{- $gateways = append $gateways (dict
            "name" (printf "%s-model-%s" $name $slug) "component" "backend" "slug" $slug "pods" $pods "config" $backend) -}}
      {{- $url := printf "http://%s-proxy.%s.svc.%s:%d/%s" $name $.Release.Namespace $.Values.clusterDomain (int $.Values.port) $slug -}}
      {{- $relayed := dict "provider" "decisiond" "base_url" $url "api_key_env" "DECISIOND_FRONT_KEY" "model" $model -}}
      {{- $_ := set $config.models $model (merge $relayed (pick $settings "description" "release_date")) -}}
    {{- end -}}
  {{- end -}}
  {{- if not $gateways }}{{ fail "the large layout needs a local model; use `layout: small`" }}{{ end -}}
  {{- $front := omit $config "memory_budget" -}}
  {{- $gateways = append $gateways (dict "name" (printf "%s-front" $name) "component" "front" "pods" .Values.front "config" $front) -}}
{{- end -}}
{{- toJson $gateways -}}
{{- end }}

{{/* The variables that a configuration reads its keys from, as JSON. A pod is given no others. */}}
{{- define "decisiond.keyVariables" -}}
{{- $variables := list "DECISIOND_METRICS_KEY" (dig "store" "password_env" "" .) -}}
{{- range concat (values .models) (values (.tenants | default dict)) }}{{ $variables = append $variables .api_key_env }}{{ end -}}
{{- if and (not .tenants) (ne (.auth | default "keys") "none") }}{{ $variables = append $variables "DECISIOND_API_KEY" }}{{ end -}}
{{- $variables | compact | uniq | sortAlpha | toJson -}}
{{- end }}
