"""Refuse an option that is given twice, where Click would drop the first value without a word."""

from collections import Counter
from typing import Any

from typer import BadParameter
from typer.core import TyperCommand, TyperOption


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                remedy = "list several regions in --boxes FILE" if option.name == "region" else "give it once"
                raise BadParameter(f"it is given {count} times: {remedy}", ctx, option)
        return super().parse_args(ctx, args)
