"""Reading a model's small files once, for the front and for its workers."""

import logging
from dataclasses import replace

from samebits.cluster.options.combined import Options
from samebits.cluster.receipts.source import source_of
from samebits.cluster.requests.intake import Intake
from samebits.workers.models.description import ModelDescription, describe_model
from samebits.workers.models.layouts import check_layout


def read_model(options: Options) -> tuple[ModelDescription, Intake]:
    """Every way in starts here, so the log's level is set here too."""
    if level := options.front.log_level:
        logging.getLogger("samebits").setLevel(level.upper())
    description = describe_model(options.engine)
    check_layout(options.engine, description.spec)
    intake = Intake(description.folder, options.front, description.tokenizer_folder)
    if description.tokenizer_json is None and intake.tokenizer:  # it was built from vocab.json
        description = replace(description, tokenizer_json=intake.tokenizer.serialized)
    tokenizer_json = description.tokenizer_json if intake.tokenizer else None
    template = intake.template.source if intake.template else None
    intake.source = source_of(description, options.front, tokenizer_json, template)
    return description, intake
