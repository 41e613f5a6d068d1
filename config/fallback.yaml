# Local d1 first, with Liquid's hosted d1 behind it.
# LIQUID_API_KEY=... SUPPORT_KEY=... HEALTH_KEY=... decisiond serve --config config/fallback.yaml
models:
  d1:
    source: LiquidAI/d1-3B-GGUF:Q8_0
  d1-hosted:
    provider: liquid
    model: d1.2
    api_key_env: LIQUID_API_KEY
routes:
  triage:
    targets: [d1, d1-hosted]
    timeout_s: 9  # the official SDKs hang up after 10
    escalate: {below_confidence: 0.5, to: d1-hosted}
default: triage
tenants:
  support: {api_key_env: SUPPORT_KEY, weight: 3, budget: {usd: 50, per: month}}
  health: {api_key_env: HEALTH_KEY, local_only: true}
