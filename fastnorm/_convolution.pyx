"""Direct and depthwise convolution. Images have the axes (batch, channel, row, pixel)."""

from fastnorm._native.conv.depthwise cimport bind_depthwise
from fastnorm._native.conv.depthwise_3x3 cimport bind_depthwise_3x3
from fastnorm._native.conv.depthwise_bands cimport bind_depthwise_bands
from fastnorm._native.conv.depthwise_gradient cimport bind_depthwise_gradient
from fastnorm._native.conv.depthwise_runs cimport bind_depthwise_runs
from fastnorm._native.conv.direct cimport bind_direct
from fastnorm._native.conv.direct_rows cimport bind_direct_rows
from fastnorm._native.conv.few_outputs cimport bind_few_outputs
from fastnorm._native.conv.filter_gradient cimport bind_filter_gradient
from fastnorm._native.conv.gated cimport bind_gated
from fastnorm._native.conv.mobile_block cimport bind_mobile_block
from fastnorm._native.conv.small_groups cimport bind_pack_small_groups, bind_small_groups
from fastnorm._native.conv.winograd_fallback cimport bind_winograd_fallback
from fastnorm._native.simd.vector cimport IS_DOUBLE, IS_HALF

direct = <size_t>bind_direct
direct_rows = <size_t>bind_direct_rows
depthwise = <size_t>bind_depthwise
depthwise_3x3 = <size_t>bind_depthwise_3x3
depthwise_bands = <size_t>bind_depthwise_bands
depthwise_runs = <size_t>bind_depthwise_runs
mobile_block = 0 if IS_DOUBLE or IS_HALF else <size_t>bind_mobile_block
gated = 0 if IS_DOUBLE or IS_HALF else <size_t>bind_gated
small_groups = <size_t>bind_small_groups
pack_small_groups = <size_t>bind_pack_small_groups
few_outputs = <size_t>bind_few_outputs
winograd_fallback = <size_t>bind_winograd_fallback
filter_gradient = <size_t>bind_filter_gradient
depthwise_gradient = <size_t>bind_depthwise_gradient
