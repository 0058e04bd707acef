"""The command `generate`."""

from ..runs.console import say
from .parser import Parser
from .startup import preload


def main(argv: list[str]) -> int:
    """Print text from a checkpoint of the char-lstm recipe."""
    parser = Parser(
        "generate", "Continue a prompt with a model that `tn-lightning run char-lstm` has trained."
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a .ckpt file, a run's folder, or ROOT/NAME")
    add("--prompt", default="", metavar="TEXT", help="the text to continue")
    add("--length", type=int, default=400, metavar="N", help="symbols to write (default: %(default)s)")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 is greedy (default: %(default)s)")
    add("--seed", type=int, metavar="N", help="the same seed gives the same text")
    options = parser.parse_args(argv)
    if not 0 <= (options.seed or 0) < 2**64:
        parser.error(f"argument --seed: give 0 to {2**64 - 1}")

    preload()
    from ..recipes.char_lstm.generate import generate_from_checkpoint
    from ..runs.folder import checkpoint_at

    arguments = (options.prompt, options.length, options.temperature, options.seed)
    say(generate_from_checkpoint(checkpoint_at(options.checkpoint), *arguments))
    return 0
