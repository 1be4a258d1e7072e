"""What the tests of the loads share, on CPUs and on GPUs."""

# A program that saves a small Llama with random weights, and a tokenizer, in the folder it is given.
TINY_MODEL = """
import sys, tokenizers, transformers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "a": 2}, "?"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(sys.argv[1])
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2,
)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
"""
