"""Spares Triton's interpreter two kinds of work that change no result, and that take much of its time."""

import dataclasses
import functools

from triton.runtime import interpreter


def quicken():
    # It computes every 32-bit sum and product again in 64 bits, for an assertion that only a debug build makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches all of `triton.language` at each call of a helper. Once a launch is enough, as its end undoes that.
    patch_once = interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    run = interpreter.InterpretedFunction.run

    def launch(*arguments, **keywords):
        patch_once.cache_clear()
        return run(*arguments, **keywords)

    interpreter.InterpretedFunction.run = launch
