"""A convolutional network and a transformer, in which TensorFlow fuses and reorders ops."""

import numpy as np
import tensorflow.compat.v1 as tf
from tf_keras.activations import gelu

from tests.tf1.graphs import values


def convolutional(batch=8, size=12, channels=(4, 8), width=16):
    """The loss, and a feed for it."""
    images = tf.placeholder(tf.float32, [None, size, size, 1])
    x = images
    for number, count in enumerate(channels, 1):
        x = tf.layers.conv2d(x, count, 5, 1, "same", activation=tf.nn.relu, name=f"conv{number}")
        x = tf.layers.max_pooling2d(x, 2, 2)
    x = tf.layers.dense(tf.layers.flatten(x), width, tf.nn.relu, name="dense")
    logits = tf.layers.dense(tf.nn.dropout(x, rate=0.4), 10, name="logits")
    loss = tf.losses.sparse_softmax_cross_entropy(np.arange(batch) % 10, logits)
    return loss, {images: values(batch, size, size, 1)}


def transformer(batch=2, length=8, width=16, blocks=2, words=50):
    tokens = tf.placeholder(tf.int32, [batch, length])
    x = tf.nn.embedding_lookup(tf.get_variable("tokens/embeddings", [words, width]), tokens)
    x += tf.get_variable("positions", [length, width])
    for number in range(blocks):
        with tf.variable_scope(f"block{number}"):
            x += _attention(tf.keras.layers.LayerNormalization(name="norm1")(x), width)
            wide = tf.keras.layers.LayerNormalization(name="norm2")(x)
            wide = tf.layers.dense(wide, 4 * width, gelu, name="up")
            x += tf.layers.dense(wide, width, name="down")
    logits = tf.layers.dense(x, words, name="head")
    loss = tf.losses.sparse_softmax_cross_entropy(tf.roll(tokens, -1, 1), logits)
    return loss, {tokens: np.random.default_rng(0).integers(words, size=(batch, length))}


def _attention(x, width, heads=4):
    def split(name):
        projected = tf.layers.dense(x, width, name=name)
        return tf.transpose(tf.reshape(projected, [*x.shape[:2], heads, -1]), [0, 2, 1, 3])

    scores = tf.matmul(split("query"), split("key"), transpose_b=True) / (width / heads) ** 0.5
    mixed = tf.transpose(tf.matmul(tf.nn.softmax(scores), split("value")), [0, 2, 1, 3])
    return tf.layers.dense(tf.reshape(mixed, x.shape), width, name="out")
