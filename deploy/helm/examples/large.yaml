# Fronts with tenants and a hosted fallback, and a Deployment for each local model.
layout: large
config:
  models:
    d1:
      source: LiquidAI/d1-3B-GGUF:Q8_0
    laya:
      source: ggml-org/Laya-GGUF:Q8_0
    d1-hosted:
      provider: liquid
      model: d1.2
      api_key_env: LIQUID_API_KEY
  routes:
    triage:
      targets: [d1, d1-hosted]
  default: triage
  tenants:
    support:
      api_key_env: SUPPORT_KEY
      weight: 3
      requests_per_minute: 6000
      budget: {usd: 50, per: month}
    health:
      api_key_env: HEALTH_KEY
      local_only: true
  store:
    url: redis://valkey:6379/0
    password_env: VALKEY_PASSWORD
workers:
  gpus: 1
  autoscaling: {enabled: true}
workersByModel:
  laya:
    gpus: 0
    autoscaling: {enabled: false}
front:
  autoscaling: {enabled: true}
serviceMonitor:
  enabled: true
