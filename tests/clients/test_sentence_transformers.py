import pytest
import torch
from comparing import AS_PLAIN_SGD, train
from forked import SERVING, forked

import torch_xla.debug.metrics as met

if SERVING:
    import datasets
    import sentence_transformers as st
    import transformers
    from sentence_transformers.sentence_transformer import losses
    from tiny_models import ROWS, WORDS, texts, tokenizer

PACKAGES, SHARE_IMPORTS = "finetuning", True
slow = pytest.mark.slow


def encoders():
    """The same on the device and on the CPU."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.2}
    transformers.BertModel(transformers.BertConfig(vocab_size=WORDS, **sizes, **rates)).save_pretrained(
        "encoder"
    )
    tokenizer().save_pretrained("encoder")
    return [st.SentenceTransformer("encoder", device=device) for device in ("xla", "cpu")]


def assert_same_embeddings(model, reference, sentences):
    assert model.device.type == "xla"
    torch.testing.assert_close(model.encode(sentences), reference.encode(sentences), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "loss",
    [
        "MultipleNegativesRankingLoss",
        pytest.param("CachedMultipleNegativesRankingLoss", marks=slow),
        pytest.param("CoSENTLoss", marks=slow),
    ],
)
@forked()
def test_the_trainer_follows_a_plain_loop_on_the_cpu(loss):
    (model, reference), scores = encoders(), torch.linspace(0, 1, ROWS)
    rows = datasets.Dataset.from_dict({"first": texts(0), "second": texts(1), "score": scores.tolist()})
    arguments = st.SentenceTransformerTrainingArguments(
        "run", per_device_train_batch_size=ROWS, **AS_PLAIN_SGD
    )
    st.SentenceTransformerTrainer(model, arguments, rows, loss=getattr(losses, loss)(model)).train()

    def loss_of(each, device):
        return getattr(losses, loss)(each)([each.preprocess(texts(seed)) for seed in (0, 1)], scores)

    history, _ = train(reference.train(), loss_of, "cpu")
    assert history[-1] < history[0]
    assert_same_embeddings(model, reference, texts(2))
    assert_same_embeddings(st.SentenceTransformer("run/checkpoint-3", device="xla"), reference, texts(2))
    # The cached loss looks for each small batch's last token, and reads it.
    assert met.executed_fallback_ops() == []


@slow
@forked()
def test_a_pretrained_encoder_gives_the_cpus_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    models = [st.SentenceTransformer(name, device=device) for device in ("xla", "cpu")]
    assert_same_embeddings(*models, ["A cat sleeps.", "The compiler fuses three small loops into one."])
