"""The post-import hook of `python -m adaroll`.

It loads as each interpreter starts. It is outside the package because importing that imports transformers, which has
to wait for the program: the program may first set `HF_HOME`.
"""


def patch(transformers: object) -> None:
    from adaroll._patch import patch

    patch()
