"""Requests that a decode worker gives back unfinished, as vllm-ascend does when it runs out of blocks."""

from .resumer import answer_for

__all__ = ["answer_for"]
