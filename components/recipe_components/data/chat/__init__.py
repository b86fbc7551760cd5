"""A conversation's way to text and back, under any chat template.

Nothing here knows a model's name. What a template does is learned by rendering conversations whose words are marks.
"""
