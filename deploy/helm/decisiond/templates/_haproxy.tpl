{{- define "decisiond.haproxy" -}}
{{- $port := int .Values.port -}}
global
    log stdout format raw local0 notice
    maxconn 8192

defaults
    mode http
    log global
    timeout connect 1s
    timeout check 5s
    timeout http-request 10s
    # Longer than a front keeps an idle connection, so that the front is the one to close it.
    timeout http-keep-alive 60s
    timeout client {{ add (include "decisiond.timeout" .) 10 }}s
    timeout server {{ add (include "decisiond.timeout" .) 10 }}s
    # A caller who hangs up frees the backend too.
    option abortonclose
    # A decision changes nothing, so it is safe to send again, and to another pod.
    retries 2
    retry-on conn-failure empty-response 503
    option redispatch 1

resolvers cluster
{{- with .Values.proxy.nameserver }}
    nameserver given {{ . }}
{{- else }}
    parse-resolv-conf
{{- end }}
    accepted_payload_size 8192
    hold valid 1s
    hold nx 2s

frontend models
    bind "${POD_IP}:{{ $port }}"
    monitor-uri /livez
{{- $backends := list }}
{{- range include "decisiond.gateways" . | fromJsonArray }}
{{- if .slug }}
{{- $backends = append $backends . }}
    use_backend model-{{ .slug }} if { path /{{ .slug }}/relay/1 }
{{- end }}
{{- end }}
{{- range $backends }}
{{- $most := max .pods.replicas (ternary .pods.autoscaling.maxReplicas 0 .pods.autoscaling.enabled) }}

backend model-{{ .slug }}
    balance hdr(X-Decisiond-Prefix)
    hash-type consistent sdbm avalanche
    hash-balance-factor {{ $.Values.proxy.loadBoundPercent }}
    http-request set-path /relay/1
    option httpchk GET /readyz
.if version_atleast(3.0)
    # Otherwise a pod's place on the ring follows the order of DNS answers, which differs between proxies.
    default-server hash-key addr
.endif
    server-template pod {{ max 32 (mul 2 $most) }} {{ .name }}.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}:{{ $port }} resolvers cluster init-addr none resolve-prefer ipv4 check inter 1s fall 2 rise 1
{{- end }}
{{ end }}
