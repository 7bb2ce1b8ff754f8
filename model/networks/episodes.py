"""The DMN's episodic memory module. Equation numbers are those of Xiong, Merity and Socher (ICML 2016).

Shapes: b questions, n facts, d hidden size.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from model.networks.ops.fact_batches import FactBatch, select_top_facts
from model.networks.ops.operations import compute_interactions, linear
from model.networks.ops.recurrence import GRU

PASS_COUNT = 3
SKIP_CONTEXT_SCALE = 2.0
INITIAL_DOT_PRODUCT_WEIGHT = 0.1
RESIDUAL_GAIN = 0.1  # the Xavier gain of a layer that is added to a skip connection

# Maps the memory (b, d) to the context (b, d) and the gate logits (b, n).
type Episode = Callable[[Tensor], tuple[Tensor, Tensor]]
# Maps the memory (b, d) to the gate logits (b, n).
type Scorer = Callable[[Tensor], Tensor]


class EpisodicMemory(nn.Module):
    """Attends to the facts `PASS_COUNT` times, and updates the memory after each pass.

    `update` is "gru" (eq. 12, tied across passes), "relu" (eq. 13, untied) or "add" (a residual form of eq. 13).
    `skip_connections` adds a fact–memory dot product to each gate logit, and the logit-weighted facts to the context.
    A nonzero `top_facts` limits each pass to that many facts, those with the highest gates.
    """

    def __init__(
        self, hidden_size: int, attention_gru: bool, update: str, skip_connections: bool, top_facts: int
    ) -> None:
        super().__init__()
        self.update = update
        self.top_facts = top_facts
        self.attention_hidden = create_xavier_linear(4 * hidden_size, hidden_size)  # W^(1)
        self.attention_output = create_xavier_linear(hidden_size, 1, RESIDUAL_GAIN if skip_connections else 1)  # W^(2)
        self.dot_product_weight = None
        if skip_connections:
            self.dot_product_weight = nn.Parameter(torch.full((hidden_size,), INITIAL_DOT_PRODUCT_WEIGHT))
        self.attention_gru = GRU(hidden_size, hidden_size, has_external_gate=True) if attention_gru else None
        if update == "gru":
            self.update_gru = GRU(hidden_size, hidden_size)
        else:
            gain = RESIDUAL_GAIN if update == "add" else 1
            self.update_layers = nn.ModuleList(
                create_xavier_linear(3 * hidden_size, hidden_size, gain) for _ in range(PASS_COUNT)
            )

    def forward(self, facts: FactBatch, question: Tensor, gate_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the final memory (b, d) and the gate logits (b, passes, n).

        `gate_bias` (b, n) is added to the gate logits of every pass. It cannot be combined with `top_facts`.
        """
        if 0 < self.top_facts < len(facts.batch_sizes):
            run_episode = self._create_top_facts_episode(facts, question)
        else:
            run_episode = self._create_episode(facts, question, gate_bias)
        memory = question
        pass_logits = []
        for pass_index in range(PASS_COUNT):
            context, gate_logits = run_episode(memory)  # (b, d), (b, n), eq. 8-11
            memory = self._update_memory(pass_index, memory, context, question)  # (b, d), eq. 12-13
            pass_logits.append(gate_logits)
        return memory, torch.stack(pass_logits, 1)

    def _update_memory(self, pass_index: int, memory: Tensor, context: Tensor, question: Tensor) -> Tensor:
        if self.update == "gru":
            return self.update_gru.step(context, memory)  # eq. 12
        output = self.update_layers[pass_index](torch.cat([memory, context, question], 1))
        if self.update == "relu":
            return output.relu()  # eq. 13
        return memory + context + output

    def _create_episode(self, facts: FactBatch, question: Tensor, gate_bias: Tensor | None = None) -> Episode:
        """Return a pass over all `facts`. The attention GRU's inputs are projected once, for all passes."""
        score_facts = self._create_scorer(facts, question)
        gru = self.attention_gru
        gru_inputs = facts.expand_to_questions(gru.project(facts.values)) if gru else facts.values

        def run_episode(memory: Tensor) -> tuple[Tensor, Tensor]:
            logits = score_facts(memory)  # (b, n), eq. 8-9
            if gate_bias is not None:
                logits = logits + gate_bias
            gates = logits.softmax(1)  # (b, n), eq. 10
            if gru:
                states = gru.scan(gru_inputs, facts.batch_sizes, facts.pack_weights(gates))  # eq. 11
                context = facts.select_final_states(states)[:, 0]  # (b, d)
            else:
                context = facts.compute_weighted_sum(gates)  # (b, d), soft attention
            if self.dot_product_weight is not None:
                is_fact = logits > -torch.inf
                mean_weights = logits.where(is_fact, 0) / is_fact.sum(1, keepdim=True)
                context = context + SKIP_CONTEXT_SCALE * facts.compute_weighted_sum(mean_weights)
            return context, logits

        return run_episode

    def _create_top_facts_episode(self, facts: FactBatch, question: Tensor) -> Episode:
        """Return a pass that scores all `facts` without gradients, and attends to the `top_facts` highest."""
        with torch.no_grad():
            score_facts = self._create_scorer(facts, question)

        def run_episode(memory: Tensor) -> tuple[Tensor, Tensor]:
            with torch.no_grad():
                logits = score_facts(memory)
            selected_facts = select_top_facts(facts, logits, self.top_facts)
            context, _ = self._create_episode(selected_facts, question)(memory)
            return context, logits

        return run_episode

    def _create_scorer(self, facts: FactBatch, question: Tensor) -> Scorer:
        """Return eq. 8-9 as a function of the memory. The question's terms are computed once, for all passes."""
        question_weight, memory_weight = (half.contiguous() for half in self.attention_hidden.weight.chunk(2, 1))
        question_terms = [
            linear(compute_interactions(chunk, questions), question_weight) + self.attention_hidden.bias
            for chunk, questions in facts.iterate_pairs(question)
        ]

        def score_chunk(question_term: Tensor, chunk: Tensor, memory: Tensor) -> Tensor:
            hidden = (question_term + linear(compute_interactions(chunk, memory), memory_weight)).tanh()  # eq. 8-9
            logits = hidden @ self.attention_output.weight[0] + self.attention_output.bias  # eq. 9
            if self.dot_product_weight is None:
                return logits
            return logits + (chunk * (memory * self.dot_product_weight)).sum(-1)

        def score_facts(memory: Tensor) -> Tensor:
            chunks = zip(question_terms, facts.iterate_pairs(memory), strict=True)
            return facts.unpack_scores(torch.cat([score_chunk(term, *pair) for term, pair in chunks]))

        return score_facts


def create_xavier_linear(input_size: int, output_size: int, gain: float = 1.0) -> nn.Linear:
    """Return a linear layer with Xavier-uniform weights and a zero bias."""
    layer = nn.Linear(input_size, output_size)
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
