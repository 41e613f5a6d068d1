"""The endpoints that decide."""

from decisiond.api import batch, openai_decisions, schema_decision, systemone

ENDPOINTS = (systemone.ENDPOINT, batch.ENDPOINT, openai_decisions.ENDPOINT, schema_decision.ENDPOINT)
