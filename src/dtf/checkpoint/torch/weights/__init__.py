"""`dtf.save` and `dtf.load`: a model's weights alone, in the formats of safetensors, Transformers and PEFT."""
