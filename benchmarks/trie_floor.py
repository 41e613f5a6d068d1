"""The fewest tokens that could answer some requests: the size of the trie of all their prompts."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from decisiond.api.systemone import parse_request
from decisiond_worker.families import select_family
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.runners.llama import library
from decisiond_worker.runners.llama.model import LlamaModel
from decisiond_worker.runners.llama.multimodal import LlamaMultimodalProcessor
from decisiond_worker.tokens import find_common_prefix_length
from tests.workloads import Request


class TrieFloor:
    def __init__(self, file: Path, projector: Path | None) -> None:
        library.initialize_backends()
        model = LlamaModel(str(file), gpu=False)
        self._family = select_family(model)(
            model, None, projector and LlamaMultimodalProcessor(str(projector), model, 1)
        )

    def tokens(self, bodies: Iterable[Request]) -> int:
        prompts = [""]
        for body in bodies:
            each = parse_request("", "", dict(body)).request
            tasks = self._family.create_tasks(
                EngineRequest(0, "", each.state, each.question_ids, each.questions, media=each.media)
            )
            prompts += (prompt.tokens for task in tasks for prompt in task.prompts)
        # A model that reads both ways can share nothing.
        if self._family.requirements.requires_single_pass:
            return sum(map(len, prompts))
        return sum(
            len(later) - find_common_prefix_length(earlier, later) for earlier, later in pairwise(sorted(prompts))
        )
