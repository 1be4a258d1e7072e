"""Commands for users' jobs. They read their own flags, as the copy on hosts does."""

from typing import Any

from typer import Context, Typer
from typer._click.shell_completion import CompletionItem
from typer.core import TyperCommand

app = Typer()


class _Unparsed(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return args

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        from hpcdeploy.agent.users.arguments import next_words

        words = next_words(ctx.info_name, ctx.args, incomplete)
        return [CompletionItem(word) for word in words if word.startswith(incomplete)]


def _hand_over(context: Context) -> None:
    from hpcdeploy.agent.users import main

    main.run(context.obj, [str(context.info_name), *context.args])


for name, about in {
    "submit": "Run a command on the cluster, once for each GPU or node.",
    "sweep": "Search hyperparameters with Optuna, on a job array.",
    "job": "List your jobs; show, explain, wait for or cancel one.",
}.items():
    app.command(name, cls=_Unparsed, help=about)(_hand_over)
