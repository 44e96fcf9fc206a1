"""What `campaign check` reads of a recipe's data: the first rows, and one with its loss mask."""

import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from campaign.base.errors import BadInput
from campaign.base.text import read_text
from campaign_recipes.catalog import VALIDATION, Common, Evaluate, FineTune, Pretrain, RowReading, Tuning
from campaign_recipes.data import examples
from campaign_recipes.data.convert import beginning
from campaign_recipes.data.encoding import Encoder, TokenSequence
from campaign_recipes.data.examples import Example
from campaign_recipes.data.files import DataFile, Row
from campaign_recipes.data.inputs import input_files
from campaign_recipes.data.template import PLAIN_TEMPLATE

log = logging.getLogger(__name__)

_LINES = 100  # of each file
_FILES = 10  # of each input, evenly spread
_BLOCK = 1 << 18


class _NoTokenizer(BadInput):
    """The model's tokenizer cannot be opened here."""


def preview(arguments: Common, inputs: Mapping[str, Path | None], row: int | None) -> list[str]:
    """Lines for the user. Raises BadInput for what would make the stage fail."""
    lines: list[str] = []
    if (
        row is None
        and isinstance(arguments, Tuning)
        and (arguments.lora or getattr(arguments, "packing", False))
    ):
        _check_model(arguments, inputs)
    for name, root in inputs.items():
        if name == "model" or root is None:
            continue
        reader = _Preview(arguments.for_input(name), inputs, lines)
        files = input_files(arguments, name, root, inputs.get(VALIDATION), lines.append)
        if row is None:
            reader.read_first(name, files)
        else:
            reader.show(name, files[0], row)
    return list(dict.fromkeys(lines))


def _check_model(arguments: Tuning, inputs: Mapping[str, Path | None]) -> None:
    """Refuses LoRA targets and packing that do not suit the model, if its config can be opened here."""
    from campaign_recipes.model import build, lora, packing, source

    if (folder := inputs.get("model")) is None and "model" in inputs:
        return
    try:
        model = build.skeleton((source.trained(folder) if folder else source.new(None, None)).config)
    except BadInput as error:
        log.debug("The job may have other versions of the libraries: %s", error)
        return
    if arguments.lora:
        lora.LoraLayers.choose(model, build.blocks(model), arguments.lora, folder)
    if isinstance(arguments, FineTune) and arguments.packing:
        packing.check(model.config, source.sequence_length(model.config, arguments.seq_len))


class _Preview:
    """Reads rows as the recipe will, and adds what it finds to `lines`."""

    def __init__(self, arguments: Common, inputs: Mapping[str, Path | None], lines: list[str]) -> None:
        self._arguments, self._inputs, self._say = arguments, inputs, lines.append

    def read_first(self, name: str, files: list[DataFile]) -> None:
        read, count, unread = files[:: -(-len(files) // _FILES)], 0, set()
        for file in read:
            if file.kind in ("npy", "bin"):
                self._map_tokens(file)
                continue
            for _, _, found in self._rows(file, 1, _LINES):
                count += 1
                unread |= set(found.unread if isinstance(found, Example) else ())
        if not count and all(file.kind == "jsonl" for file in files):
            self._say(f"warning: {name} has no rows in its first {_LINES} lines")
            return
        which = files[0].path.name if len(files) == 1 else f"{len(read)} of {len(files)} files"
        self._say(f"{name}: read the first {count:,} rows of {which}" if count else f"{name}: opened {which}")
        if unread and isinstance(self._arguments, FineTune):
            self._say(f"{name}: not learned from: {', '.join(f'`{key}`' for key in sorted(unread))}")

    def show(self, name: str, file: DataFile, number: int) -> None:
        if file.kind != "jsonl":
            raise BadInput(f"{file.path} has no rows: every token in it is learned")
        shown = next(self._rows(file, number, number + _LINES), None)
        if shown is None:
            raise BadInput(f"{file.path} has no row {number}")
        copy, offset, found = shown
        tokenizer = self._tokenizer
        try:
            sample = self._encode(Encoder(tokenizer), found)
        except ValueError as error:
            raise copy.bad(offset, str(error)) from None
        lines = [
            f"{name}: {copy.where(offset)}: {len(sample.tokens):,} tokens, {sample.targets:,} in the loss"
        ]
        if (limit := self._arguments.seq_len) and len(sample.tokens) > limit and isinstance(found, Example):
            lines.append(f"It is longer than seq_len, {limit}, and will be cut.")
        for scored, run in itertools.groupby(
            zip(sample.tokens, sample.scored, strict=True), lambda pair: pair[1]
        ):
            text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
            gutter = "   loss |" if scored else "        |"
            lines += [
                f"{gutter} {line}" for line in text.replace("\n", "\\n\n").removesuffix("\n").split("\n")
            ]
        self._say("\n".join(lines))

    def _encode(self, encoder: Encoder, found: Example | str) -> TokenSequence:
        if isinstance(found, str):
            return encoder.document(found)
        if self._is_answered(found):
            return encoder.supervised(found)
        return TokenSequence.of(encoder.prompt(found), [])

    def _is_answered(self, found: Example) -> bool:
        return isinstance(self._arguments, FineTune | Evaluate) and found.answer is not None

    def _rows(self, file: DataFile, first: int, last: int) -> Iterator[tuple[DataFile, int, Example | str]]:
        """Those on these lines, each with the file and offset that name it."""
        file = beginning(file, last)
        if file.kind != "jsonl":
            return
        blocks = (file.lines(at, at + _BLOCK) for at in range(0, file.size, _BLOCK))
        for offset, line in itertools.islice(itertools.chain.from_iterable(blocks), first - 1, last):
            try:
                if (row := file.parse(offset, line)) is not None:
                    yield file, offset, file.interpret(offset, row, self._interpret)
            except BadInput as error:
                if not (isinstance(self._arguments, Pretrain) and self._arguments.skip_bad_rows):
                    raise
                self._say(f"warning: skip_bad_rows will skip {error}")

    def _interpret(self, row: Row) -> Example | str:
        arguments = self._arguments
        if isinstance(arguments, Pretrain):
            return examples.document(row, arguments.text_field)
        assert isinstance(arguments, RowReading)
        row = examples.renamed(row, arguments.columns, arguments.ignore_fields)
        if isinstance(arguments, Evaluate) and examples.is_document(row, arguments.columns):
            return examples.document(row)
        found = examples.with_answer(row) if isinstance(arguments, FineTune) else examples.example(row)
        if not isinstance(found.prompt, str) and self._encoder:
            self._encoder.check(found, answered=self._is_answered(found))
        return found

    def _map_tokens(self, file: DataFile) -> None:
        from campaign_recipes.data.tokens import map_tokens

        assert isinstance(self._arguments, Pretrain)
        map_tokens(file.path, 0, self._arguments.token_dtype or "uint16")

    @functools.cached_property
    def _encoder(self) -> Encoder | None:
        try:
            tokenizer = self._tokenizer
        except (_NoTokenizer, ImportError) as error:
            self._say(f"the chat template was not tried: {error}")
            return None
        assert isinstance(self._arguments, RowReading)
        allowed = self._arguments.allow_dropped
        return Encoder(tokenizer, self._warn_of_drop if allowed else None)

    def _warn_of_drop(self, what: str) -> None:
        self._say(f"warning: the chat template drops {what.partition(' of message')[0]}")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        arguments, folder = self._arguments, self._inputs.get("model")
        names_one = isinstance(arguments, Pretrain) and (
            arguments.tokenizer or isinstance(arguments.config, str)
        )
        if names_one:
            raise _NoTokenizer("a new model's own tokenizer is opened only by its job")
        if "model" in self._inputs and folder is None:
            raise _NoTokenizer(
                "the model is not here yet; --set stages.STAGE.inputs.model=PATH names a stand-in"
            )
        return _open_tokenizer(
            folder, read_text(Path(arguments.chat_template)) if arguments.chat_template else None
        )


@functools.lru_cache(maxsize=4)
def _open_tokenizer(folder: Path | None, template: str | None) -> Any:
    """Imported late: it takes seconds, and only chats need it."""
    from campaign_recipes.model import source

    try:
        tokenizer = source.trained(folder).tokenizer if folder else source.byte_tokenizer()
    except BadInput as error:  # the job may have other versions of the libraries
        raise _NoTokenizer(str(error)) from None
    tokenizer.chat_template = template or tokenizer.chat_template or PLAIN_TEMPLATE
    return tokenizer
