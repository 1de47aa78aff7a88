from pathlib import Path

KERNELS = Path(__file__).parents[2] / "kernels" / "cpu"


def with_one_set(name):
    """gcc's arguments for the kernels. The other sets take long to compile, so their names stand for this one too."""
    others = [path.stem for path in (KERNELS / "isa").glob("*.c") if path.stem != name]
    aliases = [f"-Wl,--defsym={other}_kernels={name}_kernels" for other in others]
    return [*aliases, *KERNELS.glob("*.c"), KERNELS / "isa" / f"{name}.c"]
