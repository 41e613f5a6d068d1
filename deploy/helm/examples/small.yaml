# Two replicas, each with both models on one GPU. Callers use DECISIOND_API_KEY.
config:
  models:
    d1:
      source: LiquidAI/d1-3B-GGUF:Q8_0
    laya:
      source: ggml-org/Laya-GGUF:Q8_0
      load: on_demand
  default: d1
workers:
  gpus: 1
