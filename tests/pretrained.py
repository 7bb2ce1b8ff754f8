"""Tiny models with seeded weights, saved in the hub's directory layout, so that no test downloads one."""

import json

import torch

WORDS = (
    "ann bob key map door red green blue car automobile ship dawn hides finds sails the a b c d where who is hat coat "
    "train late flour cups election won mat under doctor physician"
).split()
SYNONYMS = {"automobile": "car", "physician": "doctor"}
STOP_WORDS = ("the", "a", "who", "where", "is")
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = {token: token_id for token_id, token in enumerate(SPECIAL_TOKENS + WORDS)}


def write_tokenizer(directory):
    from transformers import BertTokenizer

    BertTokenizer(VOCABULARY, bos_token="[CLS]", eos_token="[SEP]").save_pretrained(directory)


def write_encoder(directory, seed=0, is_bag_of_words=True):
    """Write a BERT. With `is_bag_of_words` it averages its word embeddings, of which only synonyms are similar."""
    from transformers import BertConfig, BertModel

    torch.manual_seed(seed)
    sizes = {"hidden_size": 200, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 16}
    bert = BertModel(BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=64, **sizes))
    with torch.no_grad():
        for name, parameter in bert.named_parameters():
            if not is_bag_of_words:
                parameter.add_(0.05 * torch.randn_like(parameter))
            elif "LayerNorm" not in name:
                parameter.zero_()
        embeddings = bert.embeddings.word_embeddings.weight
        embeddings[len(SPECIAL_TOKENS) :].normal_()
        for word, synonym in SYNONYMS.items():
            embeddings[VOCABULARY[word]] = embeddings[VOCABULARY[synonym]]
        if is_bag_of_words:
            embeddings[[VOCABULARY[word] for word in STOP_WORDS]] = 0
    return _save_model(bert, directory)


def write_language_model(directory, model_type="t5", seed=0):
    """Write a language model: `t5` or `bart`, which are seq2seq, or `gpt2`, which is causal."""
    import transformers

    torch.manual_seed(seed)
    token_settings = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    if model_type == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(decoder_start_token_id=0, **sizes, **token_settings)
        model = transformers.T5ForConditionalGeneration(config)
    elif model_type == "bart":
        sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
        config = transformers.BartConfig(init_std=0.3, **sizes, **token_settings)
        model = transformers.BartForConditionalGeneration(config)
    else:
        sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 64}
        config = transformers.GPT2Config(initializer_range=0.3, **sizes, **token_settings)
        model = transformers.GPT2LMHeadModel(config)
    return _save_model(model, directory)


def write_image_text(directory, seed=0):
    from transformers import SiglipConfig, SiglipModel

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    token_settings = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": 0}
    config = SiglipConfig(text_config=sizes | token_settings, vision_config=sizes | {"image_size": 64})
    _save_model(SiglipModel(config), directory)
    normalization = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(normalization))
    return directory


def _save_model(model, directory):
    model.save_pretrained(directory)
    write_tokenizer(directory)
    return directory
