"""How work is laid out for each kind of adapter. No choice here changes an integer."""

from dataclasses import dataclass, replace

from octavo.program.dims import Dim


@dataclass(frozen=True)
class Tile:
    """A workgroup's part of a matrix product.

    It has `across` by `down` threads, and each sums `rows` rows by `quads` times four columns.
    `stage` turns of 16 bytes go through workgroup memory at a time; 0 reads the operands directly.
    All are powers of two.
    """

    rows: int
    quads: int
    across: int
    down: int
    stage: int

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return 4 * self.quads * self.across

    def fitted(self, columns: Dim, fewest_threads: int) -> "Tile":
        """Halved in width for as long as that saves a fifth of the padded columns."""
        if not isinstance(columns, int) or self.width == 4:
            return self
        if -(-columns // (self.width // 2)) > 1.6 * -(-columns // self.width):
            return self
        if self.across == 1:
            return replace(self, quads=self.quads // 2).fitted(columns, fewest_threads)
        down = max(self.down, 2 * fewest_threads // self.across)
        return replace(self, across=self.across // 2, down=down).fitted(columns, fewest_threads)


@dataclass(frozen=True)
class Tuning:
    """A product takes the first of `tiles` that makes `enough_groups` workgroups, or else the last.

    `lanes` threads run in lockstep. `share` is how much of a row one thread should reduce.
    `skips_branches` says that code which no thread enters costs nothing. Attention keeps about
    `most_scores` at a time.
    """

    name: str
    tiles: tuple[Tile, ...]
    enough_groups: int
    threads: int
    lanes: int
    share: int
    skips_branches: bool = True
    reads_textures: bool = False
    most_turns: int = 2**62
    most_scores: int = 2**24


DISCRETE = Tuning(
    "discrete",
    (Tile(8, 2, 16, 16, 4), Tile(4, 1, 16, 16, 4), Tile(2, 1, 8, 8, 8)),
    enough_groups=96,
    threads=256,
    lanes=32,
    share=16,
)
# Within the least that Vulkan promises: 128 threads and 16 KiB of workgroup memory.
INTEGRATED = Tuning(
    "integrated",
    (Tile(4, 2, 8, 16, 4), Tile(2, 1, 8, 8, 4)),
    enough_groups=32,
    threads=128,
    lanes=32,
    share=32,
)
# Lavapipe reads a buffer or workgroup memory one lane at a time, but gathers from a texture five
# times as fast. It runs both sides of a branch, and ends a shader's loops after 65,535 turns.
SOFTWARE = Tuning(
    "software",
    (Tile(8, 2, 8, 1, 0),),
    enough_groups=1,
    threads=32,
    lanes=8,
    share=4096,
    skips_branches=False,
    reads_textures=True,
    most_turns=65_535,
)


def tuning_for(kind: str, most_threads: int, shared_bytes: int) -> Tuning:
    if kind == "software":
        return SOFTWARE
    is_roomy = most_threads >= DISCRETE.threads and shared_bytes >= 32768
    return DISCRETE if kind == "discrete" and is_roomy else INTEGRATED
