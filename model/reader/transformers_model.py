"""Any seq2seq or causal language model, through transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model.reader.language_model import EMPTY_ANSWER_LOG_LIKELIHOOD, MAX_ANSWER_TOKENS, MAX_CONTEXT_TOKENS
from pipeline.errors import RwmnError
from pipeline.runtime.allocator import retain_freed_memory

MAX_ANSWER_FRACTION = 0.25  # of the context length


class TransformersModel:
    """A `LanguageModel`. No code from `directory` is executed."""

    def __init__(self, name: str, directory: Path, device: str) -> None:
        try:
            self.network, self.tokenizer, missing_weights = _load_pretrained(directory, device)
        except Exception as error:  # the loaders' errors share no base class
            first_line = str(error).partition("\n")[0]
            raise RwmnError(f"--reader {name}: cannot load it as a seq2seq or causal model ({first_line})") from error
        config = self.network.config
        self.device = device
        self.is_causal = not config.is_encoder_decoder
        is_encoder_only = self.is_causal and getattr(config, "is_decoder", True) is False
        if missing_weights or is_encoder_only:
            raise RwmnError(
                f"--reader {name}: it is not a seq2seq or causal model, or some of its weights are missing."
            )
        self.is_base_model = self.is_causal and not self.tokenizer.chat_template  # it only continues text

        position_count = getattr(config, "max_position_embeddings", None) or MAX_CONTEXT_TOKENS
        context_length = min(position_count, MAX_CONTEXT_TOKENS)
        self.max_answer_tokens = min(int(context_length * MAX_ANSWER_FRACTION), MAX_ANSWER_TOKENS)
        self.max_prompt_tokens = context_length - self.max_answer_tokens
        retain_freed_memory()

    @torch.inference_mode()
    def compute_log_likelihoods(self, prompt: str, answers: Sequence[str]) -> np.ndarray:
        prompt_ids = self._tokenize_prompt(prompt)
        encoder_outputs = None if self.is_causal else self.network.get_encoder()(prompt_ids)
        # Answers that differ only in their last token, such as letters, share one forward pass.
        log_probs_by_prefix: dict[tuple[int, ...], Tensor] = {}
        scores = []
        for answer in answers:
            answer_ids = self._tokenize_answer(answer)
            prefix = tuple(answer_ids[:-1])
            if prefix not in log_probs_by_prefix:
                log_probs_by_prefix[prefix] = self._compute_log_probs(prompt_ids, encoder_outputs, prefix)
            token_scores = log_probs_by_prefix[prefix][range(len(answer_ids)), answer_ids]
            scores.append(token_scores.mean())
        return torch.stack(scores).nan_to_num(EMPTY_ANSWER_LOG_LIKELIHOOD).double().numpy()

    @torch.inference_mode()
    def generate_answer(self, prompt: str, answer_prefix: str) -> str:
        if self.is_base_model:
            prompt += answer_prefix
        prompt_ids = self._tokenize_prompt(prompt)
        (output_ids,) = self.network.generate(
            prompt_ids,
            attention_mask=torch.ones_like(prompt_ids),
            max_new_tokens=self.max_answer_tokens,
            do_sample=False,
            num_beams=1,
        )
        if self.is_causal:  # its output starts with the prompt
            output_ids = output_ids[prompt_ids.shape[1] :]
        return self.tokenizer.decode(output_ids, skip_special_tokens=True)

    def _compute_log_probs(self, prompt_ids: Tensor, encoder_outputs: Any, prefix: tuple[int, ...]) -> Tensor:
        """Return the next-token distributions after the prompt and after each token of the answer's `prefix`."""
        step_count = len(prefix) + 1
        if self.is_causal:
            input_ids = torch.cat([prompt_ids, prompt_ids.new_tensor([prefix])], dim=1)
            output = self.network(input_ids, logits_to_keep=step_count)
        else:
            decoder_ids = prompt_ids.new_tensor([[self.network.generation_config.decoder_start_token_id, *prefix]])
            output = self.network(encoder_outputs=encoder_outputs, decoder_input_ids=decoder_ids, use_cache=False)
        return output.logits[0, -step_count:].float().log_softmax(1).cpu()  # (step_count, vocabulary)

    def _tokenize_answer(self, answer: str) -> list[int]:
        if self.is_base_model:
            answer = f" {answer}"
        return self.tokenizer(answer, add_special_tokens=False).input_ids[: self.max_answer_tokens]

    def _tokenize_prompt(self, prompt: str) -> Tensor:
        if self.tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            # A reasoning model would otherwise start its answer with `<think>`. Other templates ignore the flag.
            token_ids = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, enable_thinking=False, return_dict=False
            )
        else:
            token_ids = self.tokenizer(prompt).input_ids
        return torch.tensor([token_ids[-self.max_prompt_tokens :]], device=self.device)  # (1, tokens)


def _load_pretrained(directory: Path, device: str) -> tuple[Any, Any, set[str]]:
    """Return the network on `device`, its tokenizer, and the names of the weights that the checkpoint lacks."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if getattr(config, "dense_act_fn", None) == "gelu_new":  # the same function, as a fused kernel
        config.dense_act_fn = "gelu_pytorch_tanh"
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    model_class: Any = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    network, loading_info = model_class.from_pretrained(
        directory,
        config=config,
        dtype=torch.float32 if device == "cpu" else "auto",
        trust_remote_code=False,
        output_loading_info=True,
    )
    return network.to(device).eval(), tokenizer, set(loading_info["missing_keys"])
