"""What each patch changes in transformers. Edits are anchored to upstream's text, and fail if an anchor has moved."""

import re

from .sources import PACKAGE, ROOT, TEMPLATES, definitions, read, replaced, search_modules

LIBRARY = "src/transformers/"
INIT, GENERATION = LIBRARY + "__init__.py", LIBRARY + "generation/"
CONFIG, UTILS, WARPERS = (GENERATION + name for name in ("configuration_utils.py", "utils.py", "logits_process.py"))


class Tree:
    """An unpacked release, and the files changed in it."""

    def __init__(self, folder):
        self.folder, self.changed = folder, set()

    def write(self, path, text):
        (self.folder / path).parent.mkdir(exist_ok=True)
        (self.folder / path).write_text(text, encoding="utf-8")
        self.changed.add(path)

    def replace(self, path, old, new):
        self.write(path, replaced(read(self.folder / path), old, new))

    def insert(self, path, before, text):
        self.replace(path, before, text + before)

    def create(self, path, text):
        licence = read(self.folder / WARPERS).split("\n\n")[0].split("\n", 1)[1]
        self.write(path, f"# Copyright 2027 The HuggingFace Inc. team.\n{licence}\n{text}")

    def export(self, name, before):
        """Export a class of `generation` from `transformers`, beside the class `before`."""
        self.insert(INIT, f'            "{before}",\n', f'            "{name}",\n')
        self.insert(
            INIT, f"    from .generation import {before} as", f"    from .generation import {name} as {name}\n"
        )
        dummies = LIBRARY + "utils/dummy_pt_objects.py"
        self.insert(
            dummies,
            f"class {before}(",
            definitions(read(self.folder / dummies))[before].replace(before, name) + "\n\n\n",
        )

    def add_tests(self, name, oracle):
        text = replaced(read(TEMPLATES / f"{name}.py"), "from tests import oracles\n", "")
        reference = definitions(read(ROOT / "tests/oracles.py"))[oracle]
        text = replaced(text, "@require_torch\n", f"{reference}\n\n\n@require_torch\n").replace("oracles.", "")
        self.create(
            f"tests/generation/test_{name}.py", replaced(text, "import unittest\n", "import math\nimport unittest\n")
        )


def add_ada(tree):
    """Add adaptive decoding to generate()

    `generate(do_sample=True, top_k=0, ada=5e-4)` samples from the tokens that
    each raise the model's confidence by more than `ada` (Zhu et al., ICML 2024,
    arXiv 2402.18223). Only tokens with p > ada can pass, so the vocabulary is
    never sorted.

    Requested in huggingface/transformers#31250. This code is model-written.
    """
    name = "AdaptiveLogitsWarper"
    warper = (
        definitions(read(PACKAGE / "adaptive.py"))[name]
        .replace(": Any", ": torch.Tensor")
        .replace("-> Any", "-> torch.Tensor")
    )
    warper = replaced(
        warper, "    def __call__", "    @add_start_docstrings(LOGITS_PROCESSOR_INPUTS_DOCSTRING)\n    def __call__"
    )
    tree.insert(WARPERS, "class TypicalLogitsWarper(", warper + "\n\n\n")

    tree.insert(
        CONFIG,
        "        typical_p (`float`",
        """\
        ada (`float`, *optional*):
            The least gain in confidence that admits a token, between 0 and 1, where 0 and 1 turn it off. Typical
            values are in the 0.0005-0.01 range. Pass `top_k=0` with it. See [this
            paper](https://huggingface.co/papers/2402.18223) for more details.
""",
    )
    tree.insert(CONFIG, "        self.typical_p = ", '        self.ada = kwargs.pop("ada", None)\n')
    tree.insert(
        CONFIG,
        "            if self.top_h is not None",
        """\
            if self.ada is not None and _should_warn("do_sample", "ada", user_set_attributes):
                minor_issues["ada"] = greedy_wrong_parameter_msg.format(flag_name="ada", flag_value=self.ada)
""",
    )

    tree.insert(UTILS, "    EncoderNoRepeatNGramLogitsProcessor,\n", f"    {name},\n")
    tree.insert(
        UTILS,
        "            if generation_config.top_h is not None",
        """\
            if generation_config.ada is not None:
                processors.append(AdaptiveLogitsWarper(generation_config.ada, min_tokens_to_keep=min_tokens_to_keep))
""",
    )
    tree.insert(LIBRARY + "pipelines/base.py", '            "typical_p",\n', '            "ada",\n')
    neighbour = "AlternatingCodebooksLogitsProcessor"
    tree.insert(GENERATION + "__init__.py", f'        "{neighbour}",\n', f'        "{name}",\n')
    tree.insert(GENERATION + "__init__.py", f"            {neighbour},\n", f"            {name},\n")
    tree.export(name, before=neighbour)
    tree.add_tests("adaptive_decoding", "adaptive_set")


def add_rollouts(tree):
    """Add beam search steered by scored rollouts

    `generate(roll_out_scorer=s, branching_factor=20, rollout_length=5)` continues
    each branch greedily, scores the text, and ranks by log-probability plus the
    weighted score (Choo et al., NeurIPS 2022, arXiv 2207.06190). Rollouts share
    one cache, and those that cannot change the result are skipped. With
    `keep_rollouts=True` they are sampled, and the best are kept whole.

    This code is model-written.
    """
    modules = search_modules()
    modules["settings"] = replaced(modules["settings"], ", or wrap a function in TextScorer", "")
    modules["__init__"] = (
        '"""Beam search steered by scored rollouts."""\n' + "\nfrom .contract import Rollouts, RolloutScorer\n"
    )
    modules["__init__"] += '\n__all__ = ["RolloutScorer", "Rollouts"]\n'
    for name, text in modules.items():
        text = re.sub(r"^from \.[\w.]*?(\w*) import", r"from .\1 import", text, flags=re.M)  # all go into one folder
        text = re.sub(r"^from transformers\.?", "from ...", text, flags=re.M)
        tree.create(
            f"{GENERATION}rollout/{name}.py",
            text.replace("from ...generation.", "from ..").replace("from ...generation ", "from .. "),
        )

    tree.insert(
        CONFIG,
        "        > Parameters that control the cache",
        """\
        > Parameters of beam search with rollouts, used when `generate` is given a `roll_out_scorer`

        branching_factor (`int`, *optional*):
            How many of its likeliest tokens each beam branches into. 20 if unset, but `keep_rollouts` then makes
            up 16 rows.
        rollout_length (`int`, *optional*):
            How many tokens each branch is continued greedily before it is scored. 5 if unset, but `keep_rollouts`
            then asks the scorer.
        keep_rollouts (`bool`, *optional*):
            Whether to sample the rollouts and keep the `num_beams` best whole, in place of one token of greedy ones.
        output_trace (`bool`, *optional*):
            Whether to return every candidate and its fate, what the search cost, and why it stopped.

""",
    )
    tree.insert(
        CONFIG,
        "        self.use_mtp = ",
        "".join(
            f'        self.{name} = kwargs.pop("{name}", None)\n'
            for name in ("branching_factor", "rollout_length", "keep_rollouts", "output_trace")
        ),
    )
    tree.insert(CONFIG, '            "streamer",\n', '            "roll_out_scorer",\n')

    tree.insert(
        UTILS,
        "            kwargs (`dict[str, Any]`, *optional*):\n                Ad hoc",
        """\
            roll_out_scorer ([`RolloutScorer`], *optional*):
                Steers the search by scoring a greedy rollout of each branch. The search samples only if this call
                passes `do_sample=True`, whatever the model's own generation config says.
""",
    )
    tree.insert(
        UTILS,
        "        # 0.b. If requested",  # after a repository has been handed `generate`'s `locals()`
        """\
        from .rollout.generate import rollout_search  # imported here because it needs this module
        from .rollout.settings import check_keywords, prepare_search

        check_keywords(kwargs, custom_generate)

""",
    )
    prepared = "generation_config, model_kwargs = self._prepare_generation_config(generation_config, **kwargs)"
    tree.replace(
        UTILS,
        f"        {prepared}\n\n        generation_mode =",
        f"""\
        roll_out_scorer = kwargs.pop("roll_out_scorer", None)
        if roll_out_scorer is None:
            {prepared}
        else:
            prepare = self._prepare_generation_config
            generation_config, model_kwargs, generation_mode_kwargs["search_settings"] = prepare_search(
                self, roll_out_scorer, generation_config, kwargs, generation_mode_kwargs, prepare
            )

        generation_mode =""",
    )
    refusal = 'GenerationMode.BEAM_SEARCH and "streamer" in generation_mode_kwargs'
    tree.replace(UTILS, refusal, refusal + ' and "search_settings" not in generation_mode_kwargs')
    tree.replace(
        UTILS, "streamer.put(input_ids.cpu())", "streamer.put(input_ids[:: generation_config.num_beams].cpu())"
    )
    tree.insert(
        UTILS,
        "        elif deprecated_mode_repo is None:\n",
        "        elif roll_out_scorer is not None:\n            decoding_method = rollout_search\n",
    )
    tree.insert(
        GENERATION + "__init__.py",
        '    _import_structure["utils"]',
        '    _import_structure["rollout"] = ["Rollouts", "RolloutScorer"]\n',
    )
    tree.insert(
        GENERATION + "__init__.py",
        "        from .stopping_criteria import",
        "        from .rollout import Rollouts, RolloutScorer\n",
    )
    for name in "Rollouts", "RolloutScorer":
        tree.export(name, before="SequenceBiasLogitsProcessor")
    tree.add_tests("rollout_search", "search")


SERIES = add_ada, add_rollouts
