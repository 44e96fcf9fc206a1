"""The example's reward. `keyword` is a key of each row of questions.jsonl."""


def short_and_relevant(completion: str, keyword: str) -> float:
    finished = completion.rstrip().endswith(".")
    return (keyword in completion.lower()) + finished - len(completion.split()) / 50
