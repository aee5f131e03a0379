"""What has been public stays public. To record additions: python -m tests.test_public_api

public_api.txt has one fact to a line, so a new optional argument adds a line and changes none.
"""

import argparse
import inspect
from pathlib import Path

from tests.docs import surface

RECORD = Path(__file__).with_name("public_api.txt")


def call_facts(name, kind, signature):
    parameters = list(signature.parameters.values())
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [each.name for each in parameters if each.default is each.empty and each.kind not in variable]
    yield f"{name}: {kind}, requires ({', '.join(required)})"
    for position, each in enumerate(parameters, 1):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {position}"
        only = ", by position only" * (each.kind is each.POSITIONAL_ONLY)
        yield f"{name}({each.replace(annotation=each.empty)}): {place}{only}"


def class_facts(name, cls):
    yield f"{name}: class"
    yield from (f"{name}: derives from {base}" for base in surface.bases(cls))
    if (signature := surface.constructor(cls)) is not None:
        yield from call_facts(name, "constructor", signature)
    for member in surface.members(cls):
        if member.signature is not None:
            yield from call_facts(f"{name}.{member.name}", member.kind, member.signature)
        else:
            yield f"{name}.{member.name}: {member.detail if member.kind == 'value' else member.kind}"


def command_facts(name, parser):
    yield f"$ {name}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield from command_facts(f"{name} {command}", subparser)
        elif not action.option_strings:
            yield f"$ {name} {action.dest.upper()}"
        for flag in action.option_strings:
            for value in [""] if action.nargs == 0 else action.choices or ["VALUE"]:
                yield f"$ {name} {flag} {value}".rstrip() + " (required)" * action.required


def facts():
    from informer._cli.arguments import _parser

    found = {f"fixture {name}" for name in surface.fixtures()} | set(command_facts("informer", _parser()))
    found.update(f"informer.typing.{name}: type" for name in surface.names("informer.typing"))
    for module in surface.MODULES:
        for short_name, thing in surface.names(module).items():
            name = f"{module}.{short_name}"
            if inspect.isclass(thing):
                found.update(class_facts(name, thing))
            elif inspect.isfunction(thing):
                kind = "async function" if inspect.iscoroutinefunction(thing) else "function"
                found.update(call_facts(name, kind, inspect.signature(thing)))
            else:
                found.add(f"{name}: constant")
    return found


def recorded():
    return set(RECORD.read_text().splitlines())


def test_nothing_public_is_removed_or_changed():
    assert sorted(recorded() - facts()) == [], "users depend on these: put them back"


def test_everything_public_is_recorded():
    assert sorted(facts() - recorded()) == [], "make these private, or run: python -m tests.test_public_api"


if __name__ == "__main__":
    RECORD.touch()
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(recorded() | facts())))
