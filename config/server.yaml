# A shared server. Set SUPPORT_KEY and ANALYTICS_KEY in its environment.
host: 0.0.0.0
port: 8080
log_format: json
request_timeout_s: 60

models:
  d1:
    source: LiquidAI/d1-3B-GGUF:Q8_0  # with no `devices`, on a GPU if there is one
    description: Triage and routing
    queue:
      max_requests: 1024
  d1-cpu:
    source: LiquidAI/d1-3B-GGUF:Q4_K_M
    devices: [cpu, cpu]  # two workers, each on its own half of the cores
    context: 4096
    truncate: true       # cut a state that is too long, rather than refuse it

default: d1  # answers `jev-latest` and requests that name no model

tenants:
  support: {api_key_env: SUPPORT_KEY}  # the variable's name, never the key
  analytics: {api_key_env: ANALYTICS_KEY}
