"""How far a model's position embeddings reach."""

import math
from typing import Any

import numpy as np

from .. import calls


def rope_settings(config: Any) -> Any:
    """Something true that names the kind of rotary embedding, or `None` if the model has none."""
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_theta", None)  # ESM has only the latter


def fixed_rotary_length(config: Any, kinds: tuple[str, ...] = ("dynamic", "longrope")) -> float:
    """The length up to which rotary embeddings of these kinds do not depend on the length of the text."""
    settings = rope_settings(config)
    if "dynamic" in kinds and "dynamic" in str(settings):
        return int(config.max_position_embeddings)
    if "longrope" in kinds and "longrope" in str(settings):
        name = "original_max_position_embeddings"
        return int(settings.get(name) or getattr(config, name, None) or 0)
    return math.inf


def deepest_nodes(prompts: Any, max_new_tokens: int) -> np.ndarray:
    """For each of the `Rows`, how many tokens a rollout may reach. The last never runs, so it takes no position."""
    deepest = np.full(len(prompts.ids), max_new_tokens)
    config = prompts.model.config.get_text_config(decoder=True)
    table_size = getattr(config, "max_position_embeddings", None)
    if not table_size or rope_settings(config):
        return deepest
    used: Any = prompts.ids.shape[1] if prompts.cache is None else int(prompts.cache.get_seq_length())
    mask = prompts.kwargs.get("attention_mask")
    has_positions = calls.takes(prompts.model.forward, "position_ids")
    if mask is not None and has_positions and not prompts.model.config.is_encoder_decoder:
        used = mask[:, :used].long().sum(1).cpu().numpy()  # padding takes no positions where the model is told them
    # A model that is already past its table has none that counts.
    return np.where(used <= table_size, np.minimum(deepest, table_size - used + 1), deepest)
