"""An LSTM reads a digit row by row, and a softmax head names it.

`head/activations` shows the predictions. The cell runs inside a loop, and its activations are what
the head reads of it: the final state.
"""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # tf.layers needs this, and the tf-keras package

import tensorflow.compat.v1 as tf
from sklearn.datasets import load_digits

from layerboard.tf1 import optimize_loss, watcher_of

images, digits = load_digits(return_X_y=True)
images = images.reshape(-1, 8, 8) / 16

with tf.Graph().as_default():
    x, y = tf.placeholder(tf.float32, [None, 8, 8]), tf.placeholder(tf.int64, [None])
    _, state = tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(32), x, dtype=tf.float32)
    predictions = tf.layers.dense(state.h, 10, tf.nn.softmax, name="head")
    loss = -tf.reduce_mean(tf.log(tf.gather(predictions, y, batch_dims=1) + 1e-9))
    accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(predictions, 1), y), tf.float32))
    train_op = optimize_loss(loss, None, 0.01, "Adam", clip_gradients=5.0, logdir="logs/recurrent")

    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for step in range(201):
            batch = slice(step % 30 * 50, step % 30 * 50 + 50)
            session.run(train_op, {x: images[batch], y: digits[batch]})
        watcher_of(train_op).finish(session)
        print(f"accuracy {session.run(accuracy, {x: images[1500:], y: digits[1500:]}):.2f}")
