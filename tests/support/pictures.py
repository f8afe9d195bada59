"""Chats with pictures of one colour."""

from PIL import Image

from tests.prompts.vision import part, saved, user

QUESTION = "What color is this image? Answer in one word."


def picture(colour, size=(96, 64)):
    return Image.new("RGB", size, colour)


def about(*colours, question=QUESTION, size=(96, 64)):
    return [user(*(part(saved(picture(colour, size))) for colour in colours), question)]
