"""What a response says of why its model answered. A route's first choice needs no explaining, and gets none."""

from decisiond.decisions import Decision


def routing_fields(decision: Decision) -> dict[str, object]:
    fields: dict[str, object] = {}
    if decision.passed_over:
        fields["x_passed_over"] = [{"model": model, "reason": why} for model, why in decision.passed_over.items()]
    if decision.is_canary:
        fields["x_canary"] = True
    return fields
