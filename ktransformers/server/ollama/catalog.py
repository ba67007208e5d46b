"""The one model, as /api/tags, /api/ps and /api/show describe it."""

import hashlib
from datetime import datetime, timezone

from ktransformers.server.replies import Json
from ktransformers.server.service import Service

# Not ours: clients choose their features by it. This is the first Ollama that Codex takes to have /v1/responses.
VERSION = "0.13.4"

_NEVER = "2200-01-01T00:00:00Z"


def tagged_name(service: Service) -> str:
    """Clients add the default tag to a name that has none, and then look for it in the list."""
    return service.name if ":" in service.name else f"{service.name}:latest"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def listed(service: Service) -> Json:
    name = tagged_name(service)
    return {
        "name": name,
        "model": name,
        "size": service.card.bytes,
        "digest": hashlib.sha256(repr((name, service.card)).encode()).hexdigest(),  # the weights would take minutes
        **_summary(service),
    }


def running(service: Service) -> Json:
    context = service.engine.limits.context
    return {**listed(service), "expires_at": _NEVER, "size_vram": service.card.gpu_bytes, "context_length": context}


def shown(service: Service) -> Json:
    card = service.card
    model_info = {
        "general.architecture": card.family,
        "general.basename": service.name,
        "general.parameter_count": card.weights,
        f"{card.family}.context_length": service.engine.limits.context,
    }
    return {**_summary(service), "template": service.language.template, "model_info": model_info}


def _summary(service: Service) -> Json:
    card, language = service.card, service.language
    can_reason = language.can_reason or service.defaults.force_think
    capabilities = {"completion": True, "tools": bool(language.template), "thinking": can_reason}
    return {
        "modified_at": timestamp(service.created),
        "capabilities": [name for name, has_it in capabilities.items() if has_it],
        "details": {
            "parent_model": "",
            "format": card.file_format,
            "family": card.family,
            "families": [card.family],
            "parameter_size": f"{card.weights / 1e9:.1f}B" if card.weights >= 1e9 else f"{card.weights / 1e6:.1f}M",
            "quantization_level": card.weight_type,
            "context_length": service.engine.limits.context,
        },
    }
