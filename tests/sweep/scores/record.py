"""Make up answers, and record in references.jsonl what the benchmarks' own code gives for them.

Run `python tests/sweep/scores/record.py` with lmms-eval 0.7.3 installed, and with POPE's script on the path
as LLaVA keeps it (llava/eval/eval_pope.py).
"""

import io
import json
import random
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

from eval_pope import eval_pope
from lmms_eval.api.metrics import anls
from lmms_eval.tasks._task_utils import mmmu_mcq_utils as mmmu
from lmms_eval.tasks._task_utils.vqa_eval_metric import EvalAIAnswerProcessor
from lmms_eval.tasks.chartqa.utils import relaxed_correctness
from lmms_eval.tasks.screenspot.utils_rec import compute_center_accuracy
from lmms_eval.tasks.vqav2.utils import vqav2_process_results

COUNT = 300
WORDS = [
    "dog",
    "a dog",
    "Two",
    "2",
    "none",
    "0",
    "t-shirt",
    "t shirt",
    "1,000",
    "1000",
    "3.5",
    "3:30",
    "U.S.A.",
]
WORDS += [
    "red, white",
    "red/white",
    "Straße",
    "İzmir",
    "猫",
    "dog's",
    "",
    "the  Eiffel tower",
    "(on) top",
    "x" + "." * 40,
]
NUMBERS = [
    "0",
    "0.0",
    "100",
    "105",
    "95",
    "105.1",
    "-20",
    "-21",
    "50%",
    "0.5",
    "50",
    "1,000",
    "1e2",
    "nan",
    "%",
    "Yes",
]
rng = random.Random(0)


def varied(text):
    form = rng.choice(["{}"] * 6 + ["{}.", "{}!", "The {}", '"{}"', "{} ,", "{}\tok", "{}\n{}", "{}?-"])
    return rng.choice([str, str, str.upper, str.title])(form.format(text, text)).strip()


def typo(text):
    return "".join(rng.choice([c] * 8 + ["", "e", c + " "]) for c in text).strip()


def vqa_cases():
    pools = [rng.sample(WORDS, 3) for _ in range(COUNT)]
    cases = [(varied(pool[0]), [varied(rng.choice(pool)) for _ in range(10)]) for pool in pools]
    cases += [(short, [full] * 4) for short, full in EvalAIAnswerProcessor.CONTRACTIONS.items()]
    for answer, people in cases:
        answers = [{"answer": text, "answer_id": number} for number, text in enumerate(people)]
        score = vqav2_process_results({"answers": answers, "question_id": 0}, [answer])["exact_match"]
        yield "vqa", answer, people, score


def anls_cases():
    for _ in range(COUNT):
        accepted = [varied(word) for word in rng.sample(WORDS, 2)]
        answer = typo(accepted[0])
        yield "anls", answer, accepted, anls(accepted, [answer])["anls"]


def relaxed_cases():
    for _ in range(COUNT):
        at = rng.randrange(len(NUMBERS))
        truth, answer = NUMBERS[at], NUMBERS[at - rng.randrange(3)]
        answer = varied(answer) if rng.random() < 0.3 else answer
        yield "relaxed", answer, truth, relaxed_correctness(answer, truth)


def choice_cases():
    options = ["a cat", "Two dogs", "3", "none of these"]
    forms = [
        "{0}",
        "({0})",
        "{0}.",
        "{0}. {2}",
        "The answer is {0}",
        "Not ({0}) but ({1})",
        "{0} or {1}",
        "'{0}'",
    ]
    forms += [
        "{0}.{1}.x",
        "A picture of {2}",
        "it seems to me to show {2}, or else {3}",
        "I see DNA here",
        "?",
        "",
    ]
    texts, letters = mmmu.get_multi_choice_info(options)
    for _ in range(COUNT):
        answer = rng.choice(forms).format(*rng.sample(letters, 2), *rng.sample(options, 2))
        with mock.patch.object(mmmu.random, "choice", return_value=None):  # a guess counts as wrong
            read = mmmu.parse_mmmu_multi_choice_response(answer, letters, texts)
        truth = rng.choice([read or "A", *letters[::2], "B", "D"])
        yield "choice", answer, truth, read == truth


def pointing_cases():
    for _ in range(COUNT):
        x, y, left, top = (rng.randint(1, 6) for _ in range(4))
        truth = [left, top, left + 3, top + 4]
        yield "pointing", [x, y], truth, compute_center_accuracy(truth, [x, y, x, y])


def pope_cases():
    starts = [
        "Yes",
        "yes",
        "No",
        "no",
        "NO",
        "No!",
        "Nope",
        "There is not a dog",
        "It isn't",
        "I see no cat",
        "",
    ]
    ends = ["", ".", ", there is.", ". It is not here.", ", it is not", "\nno", " , no."]
    answers = [(rng.choice(starts) + rng.choice(ends)).strip() for _ in range(COUNT)]
    truths = rng.choices(["yes", "no"], k=COUNT)
    read = [{"text": answer} for answer in answers]
    with tempfile.NamedTemporaryFile("w") as labels, redirect_stdout(io.StringIO()) as printed:
        print(*(json.dumps({"label": truth}) for truth in truths), sep="\n", file=labels, flush=True)
        eval_pope(read, labels.name)
    yield from (("yes_no", a, truth, r["text"] == truth) for a, truth, r in zip(answers, truths, read))
    lines = (line.split(": ") for line in printed.getvalue().splitlines() if ": " in line)
    yield "pope", None, None, {name: float(value) for name, value in lines}


makers = vqa_cases, anls_cases, relaxed_cases, choice_cases, pointing_cases, pope_cases
lines = [json.dumps(case, ensure_ascii=False) + "\n" for make in makers for case in make()]
Path(__file__).with_name("references.jsonl").write_text("".join(lines), encoding="utf-8")
