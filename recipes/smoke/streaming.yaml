# A stream through the datasets library (the `hub` extra), here from a local folder.
_base_: smoke/full

dataset:
  _target_: recipe_components.data.HubDataset
  path: null
  name: ${bundled:examples/data}
  streaming: true
dataloader: {shuffle_buffer: 16}
