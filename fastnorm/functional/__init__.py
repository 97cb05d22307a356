"""The public functions. Arrays go straight to their Jobs; Tensors and traced values go to an operator."""

from fastnorm.functional.convolutions import conv2d as conv2d
from fastnorm.functional.norm_gradients import batch_norm_backward as batch_norm_backward
from fastnorm.functional.norm_gradients import group_norm_backward as group_norm_backward
from fastnorm.functional.norm_gradients import instance_norm_backward as instance_norm_backward
from fastnorm.functional.norm_gradients import layer_norm_backward as layer_norm_backward
from fastnorm.functional.norm_gradients import rms_norm_backward as rms_norm_backward
from fastnorm.functional.norms import add_layer_norm as add_layer_norm
from fastnorm.functional.norms import add_rms_norm as add_rms_norm
from fastnorm.functional.norms import batch_norm as batch_norm
from fastnorm.functional.norms import batch_norm_train as batch_norm_train
from fastnorm.functional.norms import channel_norm as channel_norm
from fastnorm.functional.norms import group_norm as group_norm
from fastnorm.functional.norms import instance_norm as instance_norm
from fastnorm.functional.norms import layer_norm as layer_norm
from fastnorm.functional.norms import rms_norm as rms_norm
from fastnorm.functional.norms import update_running_stats as update_running_stats
from fastnorm.functional.pools import avg_pool2d as avg_pool2d
from fastnorm.functional.pools import max_pool2d as max_pool2d
from fastnorm.functional.resizing import resize as resize
