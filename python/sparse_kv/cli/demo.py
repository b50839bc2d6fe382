"""sparse-kv demo."""

from typing import Any

from sparse_kv.cli import options
from sparse_kv.cli.output import quiet_libraries, show
from sparse_kv.core.defaults import DEFAULT_MODEL

LENGTH = 3500  # about a minute on two cores
FACTS = 3


@options.model_argument
@options.engine_flags(*options.LOADING, "quantize")
def demo(model_name: options.ModelName = DEFAULT_MODEL, **flags: Any) -> None:
    """Recall facts from a long document, beside stock transformers."""
    from sparse_kv.cli.progress import progress_bar
    from sparse_kv.documents.answering import Document
    from sparse_kv.documents.model import DocumentModel
    from sparse_kv.evaluation.quiz import make_quiz, take_quiz, take_quiz_stock

    quiet_libraries()
    model = DocumentModel(model_name, **flags)
    model.check_fits("the demo takes", LENGTH + 100)
    quiz, outcomes = make_quiz(model, LENGTH, FACTS), {}
    document = Document(model, model.engine(LENGTH + 100))
    for name, take in (("sparse_kv", take_quiz), ("transformers", take_quiz_stock)):
        with progress_bar(f"{name:<12}", LENGTH) as progress:
            outcomes[name] = take(document, quiz, progress)
    for i, (question, value) in enumerate(quiz.questions.items()):
        print(f"\n{question} (planted: {value})")
        for name, outcome in outcomes.items():
            show(f"  {name:<14}{' '.join(outcome.answers[i].text.split())}\n")
    print(f"\n{'':<14}{'reading':>9}{'tokens/s':>10}{'attended':>10}{'recalled':>10}")
    for name, outcome in outcomes.items():
        figures = f"{outcome.reading_seconds:>7.1f} s{outcome.tokens_per_second:>10.1f}{outcome.attended_share:>10.0%}"
        print(f"{name:<14}{figures}{outcome.recalled:>5} of {FACTS}")
