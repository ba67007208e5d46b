"""How `chat` and `serve` load their model. Whatever can be checked before the weights are read is checked first."""

from collections.abc import Callable

from transformers import PreTrainedModel

from ktransformers.chat.messages import Chat, Message
from ktransformers.chat.processor import ChatProcessor
from ktransformers.chat.rendering import start_renderer
from ktransformers.cli import files
from ktransformers.cli.arguments import GenerationFlags
from ktransformers.engine.defaults import RequestDefaults, recommended_sampling
from ktransformers.engine.sampler import SamplingParams
from ktransformers.loading.generation_defaults import gguf_sampling
from ktransformers.loading.tokenizer import read_tokenizer
from ktransformers.optimize.optimize import apply_plan, plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.planner import Plan
from ktransformers.weights.files import Source
from ktransformers.weights.sources import ModelSource

TEMPLATE_ADVICE = "Use the model's instruct or chat version, or give a template with --chat-template FILE."

Planner = Callable[[Source, Source | None, Source | None, Options], tuple[PreTrainedModel, Plan]]


class PlannedModel:
    """A model that is planned but not loaded yet. Creating it reads only the headers and the tokenizer."""

    def __init__(
        self,
        name: str,
        weights: str | None,
        rules: str | None,
        options: Options,
        generation: GenerationFlags,
        planner: Planner | None = None,
    ) -> None:
        self._generation = generation
        SamplingParams(**generation.sampling)  # type: ignore[arg-type]
        template_kwargs, path = generation.template_kwargs, generation.chat_template
        template = files.check_text(files.read_text(path), path) if path else None

        start_renderer()
        self.source = ModelSource(name, options.revision)
        self.empty_model, self.plan = (planner or plan_pretrained)(
            self.source, self.source if weights == name else weights, rules, options
        )
        self.tokenizer = read_tokenizer(self.source, self.plan.checkpoint.stored, template)
        if template or (template_kwargs and self.tokenizer.chat_template):
            self.check_chat([Message("user", "Hello")])

    def check_chat(self, messages: list[Message]) -> None:
        """Raises if the chat template fails on these messages."""
        options = self._generation.template_kwargs
        ChatProcessor(self.tokenizer, (), len(self.tokenizer), template_kwargs=options).chat_prompt(Chat(messages))

    def load(self) -> tuple[PreTrainedModel, RequestDefaults]:
        model, generation = apply_plan(self.empty_model, self.plan, self.empty_model.config), self._generation
        recommended = recommended_sampling(model.config, str(self.tokenizer.chat_template))
        return model, RequestDefaults(
            model.generation_config,
            recommended.overridden("the GGUF's metadata", gguf_sampling(self.plan.checkpoint.stored)),
            max_tokens=generation.max_new_tokens,
            force_think=generation.force_think,
            template_kwargs=generation.template_kwargs,
            **generation.sampling,
        )
