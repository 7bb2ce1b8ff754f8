"""Reference implementations of the models: their papers' equations, written directly, on the models' parameters.

Shapes: b questions, c choices, n facts, d width.
"""

import math

import torch
from torch.nn.functional import conv1d, conv2d, normalize, pad

RELATIVE_TOLERANCE = 1e-4
MIN_TOLERANCE_SCALE = 0.25

# These repeat the models' constants on purpose: stored runs depend on their values.
PASS_COUNT = 3
INVERSE_TEMPERATURE = 40
ANSWER_SCALE = 0.02
BAG_OF_WORDS_SCALE = 0.3
GRU_SCALE = 0.2
SKIP_CONTEXT_SCALE = 2


def assert_outputs_and_gradients_close(model, actual, expected):
    """Compare two outputs of `model`, and their gradients along a random direction."""
    direction = torch.randn(actual.shape).to(actual)  # drawn on the CPU, so that it is the same on every device
    parameters = list(model.parameters())
    actual_gradients = torch.autograd.grad((actual * direction).sum(), parameters, materialize_grads=True)
    expected_gradients = torch.autograd.grad((expected * direction).sum(), parameters, materialize_grads=True)
    pairs = zip([actual, *actual_gradients], [expected, *expected_gradients], strict=True)
    for actual_value, expected_value in pairs:
        scale = max(expected_value.abs().max(), MIN_TOLERANCE_SCALE)
        assert (actual_value - expected_value).abs().max() <= RELATIVE_TOLERANCE * scale


def apply_convolution(inputs, layer):
    """Convolve `inputs` (b, channels, rows, d) with TensorFlow's SAME padding on both axes, and apply a ReLU."""
    row_count, width = inputs.shape[2:]
    output_row_count = math.ceil(row_count / layer.stride)
    row_padding = max((output_row_count - 1) * layer.stride + layer.height - row_count, 0)
    padded = pad(inputs, ((width - 1) // 2, width // 2, row_padding // 2, row_padding - row_padding // 2))
    return conv2d(padded, layer.weight, layer.bias, stride=(layer.stride, 1)).relu()


def compute_count_sketch(inputs, sketch):
    return inputs.new_zeros(*inputs.shape[:-1], sketch.output_width).index_add(-1, sketch.bucket, inputs * sketch.sign)


def run_paper_rwmn(model, story, question, answers, write_once=False):
    """Return the logits (b, c) of Na et al.'s RWMN. Each question writes a separate memory, unless `write_once`."""
    stories = story.expand(1 if write_once else len(question), 1, -1, -1)
    memory = stories @ model.project.weight.T + model.project.bias  # (b, 1, n, d)
    for layer in model.write:
        memory = apply_convolution(memory, layer)  # (b, 3, slots, d), eq. 2-3
    query = normalize(question @ model.embed.weight.T + model.embed.bias)  # (b, d), eq. 4
    memory = memory.expand(len(query), -1, -1, -1)
    if model.cbp:
        memory_spectrum = torch.fft.rfft(compute_count_sketch(memory, model.cbp.left))
        query_spectrum = torch.fft.rfft(compute_count_sketch(query, model.cbp.right))
        memory = torch.fft.irfft(memory_spectrum * query_spectrum[:, None, None], query.shape[1])  # eq. 5
    for layer in model.read:
        memory = apply_convolution(memory, layer)  # eq. 6
    attention = torch.einsum("bjid,bd->bji", memory, query).flatten(1).softmax(1).view(memory.shape[:3])  # eq. 7
    output = normalize(torch.einsum("bjid,bji->bd", memory, attention))  # (b, d), eq. 8
    choices = normalize(answers @ model.embed.weight.T + model.embed.bias, dim=-1)  # (b, c, d)
    alpha = model.alpha_logit.sigmoid()
    return model.logit_scale * torch.einsum("bd,bcd->bc", alpha * output + (1 - alpha) * query, choices)  # eq. 9


def step_gru(gru, inputs, state, direction=0, update_gate=None):
    """Return the next state by Xiong et al.'s eq. 1-4 or, given `update_gate`, by their eq. 11."""
    input_weights = gru.feed.weight.view(*gru.shape, -1)[direction]
    biases = gru.feed.bias.view(gru.shape)[direction]
    state_weights = gru.recur[direction].split(state.shape[-1], 1)
    reset_gate = torch.sigmoid(inputs @ input_weights[1].T + state @ state_weights[1] + biases[1])
    candidate = torch.tanh(inputs @ input_weights[0].T + reset_gate * (state @ state_weights[0]) + biases[0])
    if update_gate is None:
        update_gate = torch.sigmoid(inputs @ input_weights[2].T + state @ state_weights[2] + biases[2])
    return update_gate * candidate + (1 - update_gate) * state


def run_gru(gru, inputs, direction=0, update_gates=None):
    """Return the states (steps, b, d) for `inputs` (steps, b, d)."""
    states = [torch.zeros_like(inputs[0])]
    for step, step_inputs in enumerate(inputs):
        update_gate = None if update_gates is None else update_gates[step]
        states.append(step_gru(gru, step_inputs, states[-1], direction, update_gate))
    return torch.stack(states[1:])


def run_fusion_layer(gru, sentences):
    """Return the states (n, b, d) of `gru`, summed over its directions (eq. 5-7)."""
    states = run_gru(gru, sentences)
    if gru.shape[0] == 2:
        states = states + run_gru(gru, sentences.flip(0), direction=1).flip(0)
    return states


def compute_facts(input_module, sentences):
    """Return the facts (n, b, d) for `sentences` (n, b, d)."""
    if input_module.position_weights is None:
        return run_fusion_layer(input_module.fusion, sentences)
    centered = sentences - (1 - 2 ** (1 - len(sentences))) * sentences.mean(0)
    return GRU_SCALE * run_fusion_layer(input_module.fusion, centered) + centered


def encode_text(input_module, embeddings):
    """Return the encoding (d,) of one question or choice, from its `embeddings` (tokens, d)."""
    state = run_gru(input_module.question, embeddings[:, None])[-1, 0]
    if input_module.position_weights is None:
        return state
    bag_of_words = (embeddings * input_module.position_weights[: len(embeddings)]).sum(0)
    return GRU_SCALE * state + BAG_OF_WORDS_SCALE * bag_of_words


def run_episodic_memory(module, facts, question, gate_bias=0):
    """Return the final memory (b, d) over `facts` (n, b, d), and a list of each pass's gates (n, b, 1)."""
    memory = question
    pass_gates = []
    for pass_index in range(PASS_COUNT):
        features = [facts * question, (facts - question).abs(), facts * memory, (facts - memory).abs()]  # eq. 8
        logits = module.attention_output(module.attention_hidden(torch.cat(features, 2)).tanh()) + gate_bias  # eq. 9
        if module.dot_product_weight is not None:
            logits = logits + (facts * memory * module.dot_product_weight).sum(2, keepdim=True)
        selected_facts = facts
        if 0 < module.top_facts < len(facts):
            top_indices = logits.topk(module.top_facts, 0).indices.sort(0).values
            logits = logits.gather(0, top_indices)
            selected_facts = facts.take_along_dim(top_indices, 0)
        gates = logits.softmax(0)  # eq. 10
        pass_gates.append(gates)

        if module.attention_gru:
            context = run_gru(module.attention_gru, selected_facts, update_gates=gates)[-1]  # eq. 11
        else:
            context = (gates * selected_facts).sum(0)
        if module.dot_product_weight is not None:
            context = context + SKIP_CONTEXT_SCALE * (logits * selected_facts).mean(0)

        if module.update == "gru":
            memory = step_gru(module.update_gru, context, memory)  # eq. 12
        else:
            output = module.update_layers[pass_index](torch.cat([memory, context, question], 1))
            memory = output.relu() if module.update == "relu" else memory + context + output  # eq. 13
    return memory, pass_gates


def run_paper_dmn(model, story, tokens, token_counts):
    """Return the logits (b, c) of Xiong et al.'s DMN. Each question encodes a separate copy of `story`."""
    input_module = model.input
    embeddings = (tokens.float() @ input_module.word_projection.T).flatten(0, 1)  # (b·(1 + c), tokens, d)
    has_padding = (token_counts < token_counts.max()).any()
    if has_padding or input_module.position_weights is not None:
        padded_texts = zip(embeddings, token_counts.flatten(), strict=True)
        texts = torch.stack([encode_text(input_module, text[:count]) for text, count in padded_texts])
    else:  # one batch, so that benchmarks compare with an efficient baseline
        texts = run_gru(input_module.question, embeddings.transpose(0, 1))[-1]
    texts = texts.view(*token_counts.shape, -1)  # (b, 1 + c, d)
    question = texts[:, 0]
    sentences = (story @ input_module.project.T)[:, None].expand(-1, len(texts), -1)  # (n, b, d)
    memory, _ = run_episodic_memory(model.memory, compute_facts(input_module, sentences), question)
    return (model.answer(torch.cat([question, memory], 1))[:, None] * texts[:, 1:]).sum(2)


def run_cosine_rwmn(model, similarity):
    """Return the default RWMN's scores (c,) for one question's `similarity` (c, slots, features)."""

    def read_memory(cells):
        for layer in model.read:
            padded = pad(cells, ((layer.height - 1) // 2, layer.height // 2))
            cells = conv1d(padded, layer.kernel.permute(1, 2, 0), stride=layer.stride).relu()  # eq. 6
        return cells.flatten(1) if model.read else cells.mean(1)

    if model.query_memory:
        return (INVERSE_TEMPERATURE * read_memory(similarity.mT)).exp().sum(1).log() / INVERSE_TEMPERATURE
    question_memory, choice_memory, _ = similarity.mT.chunk(3, 1)
    attention = (INVERSE_TEMPERATURE * read_memory(question_memory)).softmax(1)  # eq. 7
    return (attention * read_memory(choice_memory)).sum(1)  # eq. 8-9


def run_cosine_dmn(model, similarity):
    """Return the default DMN's scores (c,) for one question's `similarity` (c, n, features)."""
    similarity = similarity.transpose(0, 1)  # (n, c, features)
    question = model.question(similarity.amax(0)).tanh()  # (c, d)
    facts = run_fusion_layer(model.fusion, model.project(similarity))  # (n, c, d)
    mean_similarity = (similarity * (1 + model.weight_offset)).mean(2, keepdim=True)  # (n, c, 1)
    memory, pass_gates = run_episodic_memory(model.memory, facts, question, INVERSE_TEMPERATURE * mean_similarity)
    attended_similarity = (sum(pass_gates) / PASS_COUNT * mean_similarity).sum(0)
    return (attended_similarity + ANSWER_SCALE * model.answer(torch.cat([question, memory], 1)))[:, 0]


def perturb_parameters(model, std):
    """Add Gaussian noise to the parameters, so that no term of a comparison is zero by initialization."""
    for parameter in model.parameters():
        parameter.data += std * torch.randn_like(parameter)
