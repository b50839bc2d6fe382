"""sparse-kv bench."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sparse_kv.cli.output import can_plot, note, write_json
from sparse_kv.core.defaults import BENCH_SECTIONS


def bench(
    sections: Annotated[str, Option(help=f"Separated by commas: {', '.join(BENCH_SECTIONS)}.")] = "dense,peers,sparse",
    tokens: Annotated[int, Option(help="The dense context. The sparse one is four times that.")] = 32768,
    llama_cpp: Annotated[Path | None, Option(help="The folder of llama.cpp's libggml-cpu.so, to time it too.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="A folder for the JSON and the plot.")] = Path(
        "bench-results"
    ),
    threads: Annotated[int | None, Option(min=1, help="CPU threads.", show_default="the physical cores")] = None,
) -> None:
    """Time the CPU kernels beside memory bandwidth, torch and llama.cpp."""
    names = [name.strip() for name in sections.split(",")]
    if not set(names) <= set(BENCH_SECTIONS):
        raise ValueError(f"sections is {sections!r}, and needs some of {', '.join(BENCH_SECTIONS)}")
    if tokens % 4096 or not 0 < tokens <= 1 << 20:
        raise ValueError(f"tokens is {tokens}, and needs a multiple of 4,096, up to 1,048,576")
    from sparse_kv.bench import machine, run

    output.mkdir(parents=True, exist_ok=True)
    rows: list[run.Row] = []
    for row in run.measure(threads, tokens, names, llama_cpp):
        rows.append(row)
        figures = (
            f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
            for key, value in list(row.items())[2:]
        )
        print(f"{row['kernel']:<46}", *figures, flush=True)
        write_json(output / "kernels.json", {"machine": machine.describe(), "rows": rows})
    if can_plot():
        run.plot(rows, output / "kernels.png")
    note(f"Wrote the results to {output}")
