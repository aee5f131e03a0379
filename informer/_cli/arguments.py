"""The commands' flags and help texts, and the cluster and namespace that the flags choose."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

from informer._cli import terminal

if TYPE_CHECKING:
    from informer._client.client import Client


# With --remove, --older-than defaults to this many seconds, as in find_stuck. The clean-up of a more recent
# deletion may still be running, and removing its finalizer would cut that clean-up short.
_STUCK_AFTER = 300

_WATCH = """\
Print each object as an add, then every add, update and delete until Ctrl-C.
An update shows the fields that changed. A Secret's values are never printed.

examples:
  informer watch pods
  informer watch deployments.apps -A -l app=web
  informer watch pods --field-selector status.phase=Failed -o json
"""
_STUCK = """\
List the objects whose deletion finalizers hold up: by which, and for how long.

examples:
  informer stuck -A
  informer stuck -n shop --older-than 1h --remove example.com/cleanup
"""
_SHARDS = """\
Show which replica holds each shard, and how long ago each Lease was renewed.
NAME is the name that was given to Shards.

examples:
  informer shards sites -n operators
  informer shards sites -o json
"""
_DEMO = """\
Run two replicas on a throwaway cluster, stop the leader, and see the standby
receive every object as an add. With --shards, see replicas join and leave
while all of them work. It never touches a cluster of yours.
"""


class Options(argparse.Namespace):
    """The parsed flags.

    Their defaults are class attributes, and are not given to argparse. A default in a command's parser would
    overwrite a flag that was typed before the command. So `vars(options)` has only what was typed.
    """

    command: str | None = None
    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    all_namespaces: bool = False
    selector: str | None = None
    field_selector: str | None = None
    output: str | None = None
    resource: str = ""
    older_than: int = 0  # In seconds. With --remove, parse() raises the default to _STUCK_AFTER.
    remove: str | None = None
    yes: bool = False
    real: bool = False
    shards: bool = False
    name: str = ""

    def connect(self) -> Client:
        """Return a client for the cluster that --kubeconfig and --context choose, or for the default one."""
        from informer._client.client import Client  # Imported late, so that --help is quick.

        if self.kubeconfig or self.context:
            return Client.from_kubeconfig(self.kubeconfig or None, self.context or None)
        return Client()

    def chosen_namespace(self, client: Client) -> str | None:
        """Return the namespace to look in, or None for all of them. As with kubectl, -A overrides -n."""
        return None if self.all_namespaces else self.namespace or client.namespace


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.tell(f"error: {message}. See `{self.prog} --help`.")
        raise SystemExit(2)


def parse(argv: Sequence[str] | None) -> Options:
    """Parse and check the command line. On a mistake, print one line and exit with status 2."""
    parser = _parser()
    options = parser.parse_args(argv, Options())
    if options.command is None:
        parser.print_help()
        raise SystemExit(0)
    if options.command == "demo" and set(vars(options)) - {"command", "real", "shards"}:
        parser.error("the demo starts a cluster of its own, and takes no flag but --real and --shards")
    if options.command == "shards" and {"all_namespaces", "selector", "field_selector"} & set(vars(options)):
        parser.error("shards are found by their name in one namespace, so -A and selectors do not apply")
    if options.yes and options.remove is None:
        parser.error("--yes goes with --remove FINALIZER")
    if options.remove == "":
        parser.error("--remove needs the name of a finalizer, such as example.com/cleanup")
    if options.remove is not None and "older_than" not in vars(options):
        options.older_than = _STUCK_AFTER
    return options


def _parser() -> _Parser:
    parser = _Parser(
        prog="informer",
        usage="%(prog)s COMMAND [flags]",
        description="Watch Kubernetes objects change, and find those that finalizers hold.",
        epilog="`informer COMMAND --help` has examples.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    version = import_module("informer").__version__
    parser.add_argument("--version", action="version", version=f"informer {version}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND", prog="informer")
    _add_kubectl_flags(parser)

    def command(name: str, summary: str, description: str, usage: str) -> _Parser:
        return commands.add_parser(
            name,
            help=summary,
            description=description,
            usage=f"%(prog)s {usage}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )

    watch = command("watch", "print adds, updates and deletes as they happen", _WATCH, "RESOURCE [flags]")
    watch.add_argument("resource", metavar="RESOURCE", help="as for kubectl: pods, po, deployments.apps")
    _add_kubectl_flags(watch)

    stuck = command("stuck", "list the objects that finalizers hold", _STUCK, "[flags]")
    stuck.add_argument(
        "--older-than",
        metavar="AGE",
        type=_seconds,
        help="only those held this long: 90s, 5m, 2h, 1d (with --remove, 5m by default)",
    )
    stuck.add_argument(
        "--remove", metavar="FINALIZER", help="take it off them, after asking; its clean-up is skipped"
    )
    stuck.add_argument("--yes", action="store_true", help="do not ask")
    _add_kubectl_flags(stuck)

    shards = command("shards", "show who holds each shard", _SHARDS, "NAME [flags]")
    shards.add_argument("name", metavar="NAME", help="as in Shards(NAME)")
    _add_kubectl_flags(shards, selects=False)

    demo = command("demo", "see a standby take over, on a throwaway cluster", _DEMO, "[--real] [--shards]")
    demo.add_argument("--shards", action="store_true", help="share the work among all replicas")
    demo.add_argument(
        "--real", action="store_true", help="use a real etcd and kube-apiserver, downloaded on first use"
    )
    return parser


def _add_kubectl_flags(parser: argparse.ArgumentParser, *, selects: bool = True) -> None:
    """Add the flags that work as kubectl's do. `selects=False` leaves out -A and the selectors."""
    add = parser.add_argument_group("as for kubectl, before or after the command").add_argument
    add("--kubeconfig", metavar="FILE", help="instead of $KUBECONFIG or ~/.kube/config")
    add("--context", metavar="NAME", help="instead of the current context")
    add("-n", "--namespace", metavar="NAME", help="instead of the context's namespace")
    if selects:
        add("-A", "--all-namespaces", action="store_true", help="look in the whole cluster")
        add("-l", "--selector", metavar="LABELS", help="such as app=web,tier!=cache")
        add("--field-selector", metavar="FIELDS", help="such as metadata.name=web")
    add("-o", "--output", choices=["json"], metavar="json", help="print JSON")


def _seconds(text: str) -> int:
    """Parse an age such as 90s or 1h30m into seconds."""
    if text != "0" and not re.fullmatch(r"([0-9]{1,9}[dhms])+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an age: write it like 90s, 5m, 1h30m or 2d")
    return sum(
        int(count) * terminal.SECONDS_IN[unit] for count, unit in re.findall(r"([0-9]+)([dhms])", text)
    )
