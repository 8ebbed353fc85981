"""A study as a script. Every value goes through repr, so a user's text stays a string."""

from workbench.runtime.core import Runtime
from workbench.webui.python import preamble
from workbench.webui.study.analysis import Analysis, Choice


def study_script(runtime: Runtime, analysis: Analysis, choice: Choice, x: str | None) -> str:
    """`x` is that of the plot, if one is shown."""
    run, score = analysis.run, analysis.score
    # The same call would go on to answer the cells that are missing or have failed.
    is_whole = len(analysis.saved) == analysis.saved._table.total and analysis.saved.df["error"].isna().all()
    if run.source is None or not is_whole:
        lines = ["import workbench as wb", "", f"s = wb.load_run({str(run.folder)!r})"]
    else:
        arguments = {**run.source.arguments(), **run.settings}
        lines = [
            *preamble(runtime),
            "s = llm.sweep(",
            *(f"    {name}={value!r}," for name, value in arguments.items()),
            f"    out={str(run.folder)!r},  # holds the panel's answers, which are not computed again",
            ")",
        ]
    if analysis.sweep is not analysis.saved:
        lines.append(f"s = s.evaluate({score!r})")
    if len(analysis.sweep):
        lines.append("print(s.summary())  # s.df is the whole table")
    lines += [f"print(s.compare({axis!r}, {score!r}))" for axis in analysis.tests]
    if x:
        lines.append(f"figure = s.plot({score!r}, {x!r})")
    masks = [
        f"s.df[{axis!r}]" + (".isna()" if value is None else f".isin([{value!r}])")
        for axis, value in analysis.setting(choice.setting).items()
    ]
    if choice.failed:
        lines += ["cases = s[{}]".format(" & ".join([*masks, "s.df['error'].notna()"])), "cases"]
    elif analysis.has_answers:
        among = f"s[{' & '.join(masks)}]" if masks else "s"
        lines += [f"cases = {among}.worst({choice.cases}, {score!r})", "cases"]
    return "\n".join(lines)
