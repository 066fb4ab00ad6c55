"""What a scorer's model reads of each rollout."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch

from .chat import Chat, Conversation, text_of
from .chat_format import chat_format
from .contract import Rollouts, check_flags
from .decoding import decoded
from .generator import GeneratorInfo
from .text import TextReader, check_one_per_prompt
from .text_model import TextModel


class ModelScorer(TextReader):
    """Gives its `_model` each row in one `form`: "continuation", "joined", "pair" or "chat"."""

    _model: TextModel
    form: str

    def __init__(self, model_tokenizer: Any, messages: Any, pair: bool | None, weight: float, max_score: float):
        super().__init__(model_tokenizer, weight, max_score)
        check_flags(pair=False if pair is None else pair)
        if messages is not None and not all(map(_is_conversation, messages)):
            raise TypeError("`messages` has to hold one conversation, a list of dicts with a `role`, for each prompt.")
        self.messages = messages

    def check(self, generator: GeneratorInfo, num_prompts: int | None) -> None:
        super().check(generator, num_prompts)
        if self.messages is not None:
            check_one_per_prompt("messages", len(self.messages), generator, num_prompts)
        for index, prompt_ids in enumerate(generator._prompts):
            self._chat(generator, index, generator._batch.offset, prompt_ids)

    def _logits(self, rollouts: Rollouts, in_windows: bool = False) -> list[torch.Tensor]:
        """For each row, shape (windows, labels). Without `in_windows`, a long text keeps only its last."""
        encoder, indices = self._model.encoder, rollouts.prompt_index.tolist()
        generator, offset = rollouts.generator, rollouts.prompt_offset
        tokenizer = rollouts._tokenizer(self.model_tokenizer)
        prompt_ids = {index: [] if self.form == "continuation" else rollouts.prompt(index) for index in set(indices)}
        by_prompt = {index: self._chat(generator, index, offset, ids) for index, ids in prompt_ids.items()}
        chats = [by_prompt[index] for index in indices]

        if self.form == "chat":
            answered = zip(chats, self._answers(rollouts, tokenizer, chats, prompt_ids))
            rows = [[encoder.conversation([*chat.messages, answer], chat.context)] for chat, answer in answered]
        else:
            if self.form == "pair":
                answers = [answer["content"] for answer in self._answers(rollouts, tokenizer, chats, prompt_ids)]
                columns = [[chat.last_question for chat in chats], answers]
            else:
                prompts, answers = rollouts.texts(tokenizer)
                gap = " " if rollouts.is_encoder_decoder else ""
                joined = (prompt + gap + answer for prompt, answer in zip(prompts, answers))
                columns = [list(joined) if self.form == "joined" else answers]
            rows = [
                encoder.windows(texts, answer) if in_windows and len(row[0]) == encoder.window else [row]
                for row, texts, answer in zip(encoder.texts(*columns), zip(*columns), answers)
            ]
        owners = [index for index, windows in zip(indices, rows) for _ in windows]
        logits = self._model.logits(list(chain(*rows)), owners, generator)
        return list(logits.double().split(list(map(len, rows))))

    def _chat(self, generator: GeneratorInfo | None, index: int, offset: int, prompt_ids: list[int]) -> Chat:
        """What the model is to read before the answer to one prompt. Raises if it cannot."""
        if self.form != "continuation" and self.messages is None and not prompt_ids:
            raise ValueError("The scorer reads the prompt, and the call has no `input_ids`. Pass them or `messages=`.")
        if self.form not in ("pair", "chat"):
            return Chat([])

        def read() -> Chat:
            chat = self._users_chat(generator, index, offset, prompt_ids)
            if self.form == "chat":
                return self._model.encoder.accepted(chat)
            _ = chat.last_question  # raises if there is none
            return chat

        return generator._once((self, index), read) if generator else read()

    def _users_chat(self, generator: GeneratorInfo | None, index: int, offset: int, prompt_ids: list[int]) -> Chat:
        """From `messages`, or else from a pipeline, or else from the prompt."""
        tokenizer = self.model_tokenizer
        if tokenizer is None and generator is not None:
            tokenizer = generator.tokenizer
        if self.messages is not None:
            messages = self.messages[offset + index]
            prompt = decoded(tokenizer, prompt_ids, skip_special_tokens=False).rstrip()
            last = text_of(messages[-1]).strip() if messages else ""
            return Chat.of(messages, continues=prompt.endswith(last) or last not in prompt)
        if generator and generator._batch.chats and generator._batch.chats[index]:
            return generator._batch.chats[index]
        is_the_calls = (
            self.model_tokenizer is None and generator is not None and generator._given_tokenizer is not None
        )
        return chat_format(tokenizer).chat(prompt_ids, self.has_loaded_tokenizer or is_the_calls)

    def _answers(
        self, rollouts: Rollouts, tokenizer: Any, chats: list[Chat], prompt_ids: dict[int, list[int]]
    ) -> Conversation:
        """Each row as the assistant's message."""
        format = chat_format(tokenizer)
        # Text that goes on from the prompt's own has to be decoded together with it.
        goes_on = [chat.is_plain or bool(chat.begun) for chat in chats]
        texts = rollouts.texts(tokenizer)[1] if any(goes_on) else []
        answers = []
        for row, (chat, index, ids) in enumerate(zip(chats, rollouts.prompt_index.tolist(), rollouts._rows())):
            if goes_on[row]:
                answers.append({"role": "assistant", "content": chat.begun + texts[row]})
            else:
                answers.append(format.answer(chat, prompt_ids[index], ids))
        return answers


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, Mapping) and "role" in each for each in value)
