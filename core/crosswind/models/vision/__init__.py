"""Images as input. The language model is Crosswind's decoder, and the image processor and the tower are transformers'.

- `families`: the vision-language models, and what the decoder must do for each. It needs no torch or transformers.
- `processor`: in the front end, from an image to a prompt's tokens and media items.
- `towers`: on the device, from those items to embeddings. `loading` reads a tower's weights.
"""
