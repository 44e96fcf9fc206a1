"""The example's rewards. `keyword` is a key of each row of questions.jsonl."""


def relevant(completion: str, keyword: str) -> float:
    return keyword in completion.lower()


def finished(completion: str) -> float:
    return completion.rstrip().endswith(".")
