"""Reads the conversation back out of a prompt that a chat template wrote."""

from typing import Any

from jinja2 import TemplateError

Conversation = list[dict[str, Any]]

_SLOT = "\ue000"  # a private-use character, which stands for a message's content


def conversation_of(prompt_ids: list[int], tokenizer: Any) -> Conversation:
    """The messages behind a prompt. A plain prompt is one user message."""
    prompt = tokenizer.decode(prompt_ids, clean_up_tokenization_spaces=False)
    marks = _marks(tokenizer)
    if not any(mark in _without_start(prompt, tokenizer) for mark in marks):
        plain = tokenizer.decode(prompt_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [{"role": "user", "content": plain}]

    # What opens an answer stands once for each answer so far, and in most templates at the end too.
    answers = prompt.count(_frame(["user", "assistant", "user"], tokenizer)[1])
    for count in max(answers - 1, 0), answers:
        turns = ["user", "assistant"] * count + ["user"]
        for roles in turns, ["system", *turns]:
            messages = _split(_without_start(prompt, tokenizer), roles, tokenizer)
            if messages and not any(mark in message["content"] for message in messages for mark in marks):
                return messages
    raise ValueError("The prompt is in a chat format, and its turns cannot be recovered exactly. Pass `messages=`.")


def _without_start(text: str, tokenizer: Any) -> str:
    """Without BOS tokens in front. A template may write one, and the tokenizer may add another."""
    while tokenizer.bos_token and text.startswith(tokenizer.bos_token):
        text = text.removeprefix(tokenizer.bos_token)
    return text


def _render(messages: Conversation, tokenizer: Any) -> str:
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return _without_start(text, tokenizer)


def _frame(roles: list[str], tokenizer: Any) -> list[str]:
    """What the template writes before, between and after messages with these roles."""
    return _render([{"role": role, "content": _SLOT} for role in roles], tokenizer).split(_SLOT)


def _marks(tokenizer: Any) -> set[str]:
    """Strings that show a text to be in the tokenizer's chat format."""
    if not tokenizer.chat_template:
        return set()
    frame = _frame(["user", "assistant", "user"], tokenizer)
    # A plain prompt may well hold an EOS, so that counts only as part of a whole delimiter.
    tokens = {token for token in tokenizer.get_added_vocab() if token in "".join(frame)}
    marks = {mark.strip() for mark in (*frame, *tokens)}
    return marks - {"", tokenizer.eos_token}


def _split(prompt: str, roles: list[str], tokenizer: Any) -> Conversation | None:
    """The messages with these roles from which the template writes exactly this prompt, if there are such."""
    try:
        opening, *delimiters = _frame(roles, tokenizer)
        rest, messages = prompt.removeprefix(opening), []
        for role, delimiter in zip(roles, delimiters):
            content, _, rest = rest.partition(delimiter) if delimiter else (rest, "", "")
            messages.append({"role": role, "content": content})
        return messages if _render(messages, tokenizer) == prompt else None
    except TemplateError:  # such as a template that takes no system message
        return None
