"""Fast CPU kernels for normalization, convolution and resize."""

from fastnorm.ops.batch_norms import (
    batch_norm,
    batch_norm_backward,
    batch_norm_train,
    channel_norm,
    update_running_stats,
)
from fastnorm.ops.convolution import PreparedConv2d, conv2d
from fastnorm.ops.group_norms import group_norm, group_norm_backward, instance_norm, instance_norm_backward
from fastnorm.ops.layer_norms import (
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)
from fastnorm.ops.pooling import avg_pool2d, max_pool2d
from fastnorm.ops.resize import resize
from fastnorm.runtime import runtime_info
from fastnorm.runtime.memory import release_memory
from fastnorm.runtime.threads import get_num_threads, set_num_threads
