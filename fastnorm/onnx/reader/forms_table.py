"""Written by tools/write_node_forms.py; do not edit. forms.py explains the rows."""

# ruff: noqa: E501
LAST_LISTED_OPSET = 29
ROWS = """
Abs 1 r r consumed_inputs?7
Abs 6 r r
Acos 7 r r
Acosh 9 r r
Add 1 rr r axis?2 broadcast?2 consumed_inputs?7
Add 6 rr r axis?2 broadcast?2
Add 7 rr r
AffineGrid 20 rr r align_corners?2
And 1 rr r axis?2 broadcast?2
And 7 rr r
ArgMax 1 r r axis?2 keepdims?2
ArgMax 12 r r axis?2 keepdims?2 select_last_index?2
ArgMin 1 r r axis?2 keepdims?2
ArgMin 12 r r axis?2 keepdims?2 select_last_index?2
Asin 7 r r
Asinh 9 r r
Atan 7 r r
Atanh 9 r r
Attention 23 rrrooo rooo is_causal?2 kv_num_heads?2 q_num_heads?2 qk_matmul_output_mode?2 scale?1 softcap?1 softmax_precision?2
Attention 24 rrroooo rooo is_causal?2 kv_num_heads?2 q_num_heads?2 qk_matmul_output_mode?2 scale?1 softcap?1 softmax_precision?2
Attention 25 rrroooo rooo is_causal?2 kv_num_heads?2 left_window_size?2 q_num_heads?2 qk_matmul_output_mode?2 right_window_size?2 scale?1 softcap?1 softmax_precision?2
AveragePool 1 r r auto_pad?3 kernel_shape!7 pads?7 strides?7
AveragePool 7 r r auto_pad?3 count_include_pad?2 kernel_shape!7 pads?7 strides?7
AveragePool 10 r r auto_pad?3 ceil_mode?2 count_include_pad?2 kernel_shape!7 pads?7 strides?7
AveragePool 19 r r auto_pad?3 ceil_mode?2 count_include_pad?2 dilations?7 kernel_shape!7 pads?7 strides?7
BatchNormalization 1 rrrrr r consumed_inputs!7 epsilon?1 is_test?2 momentum?1 spatial?2
BatchNormalization 6 rrrrr r epsilon?1 is_test?2 momentum?1 spatial?2
BatchNormalization 7 rrrrr r epsilon?1 momentum?1 spatial?2
BatchNormalization 9 rrrrr r epsilon?1 momentum?1
BatchNormalization 14 rrrrr r epsilon?1 momentum?1 training_mode?2
Bernoulli 15 r r dtype?2 seed?1
BitCast 26 r r to!2
BitShift 11 rr r direction!3
BitwiseAnd 18 rr r
BitwiseNot 18 r r
BitwiseOr 18 rr r
BitwiseXor 18 rr r
BlackmanWindow 17 r r output_datatype?2 periodic?2
Cast 1 r r to!3
Cast 6 r r to!2
Cast 19 r r saturate?2 to!2
Cast 24 r r round_mode?3 saturate?2 to!2
CastLike 15 rr r
CastLike 19 rr r saturate?2
CastLike 24 rr r round_mode?3 saturate?2
CausalConvWithState 27 rroo rr activation?3
CausalConvWithState 29 rroo rr activation?3 dilation?2
Ceil 1 r r consumed_inputs?7
Ceil 6 r r
Celu 12 r r alpha?1
CenterCropPad 18 rr r axes?7
Clip 1 r r consumed_inputs?7 max?1 min?1
Clip 6 r r max?1 min?1
Clip 11 roo r
Col2Im 18 rrr r dilations?7 pads?7 strides?7
Compress 9 rr r axis?2
Concat 1 rv r axis?2
Concat 4 rv r axis!2
ConcatFromSequence 11 r r axis!2 new_axis?2
Constant 1 - r value!4
Constant 11 - r sparse_value?11 value?4
Constant 12 - r sparse_value?11 value?4 value_float?1 value_floats?6 value_int?2 value_ints?7 value_string?3 value_strings?8
ConstantOfShape 9 r r value?4
Conv 1 rro r auto_pad?3 dilations?7 group?2 kernel_shape?7 pads?7 strides?7
ConvInteger 10 rroo r auto_pad?3 dilations?7 group?2 kernel_shape?7 pads?7 strides?7
ConvTranspose 1 rro r auto_pad?3 dilations?7 group?2 kernel_shape?7 output_padding?7 output_shape?7 pads?7 strides?7
Cos 7 r r
Cosh 9 r r
CumProd 26 rr r exclusive?2 reverse?2
CumSum 11 rr r exclusive?2 reverse?2
DFT 17 ro r axis?2 inverse?2 onesided?2
DFT 20 roo r inverse?2 onesided?2
DeformConv 19 rrroo r dilations?7 group?2 kernel_shape?7 offset_group?2 pads?7 strides?7
DepthToSpace 1 r r blocksize!2
DepthToSpace 11 r r blocksize!2 mode?3
DequantizeLinear 10 rro r
DequantizeLinear 13 rro r axis?2
DequantizeLinear 21 rro r axis?2 block_size?2
DequantizeLinear 23 rro r axis?2 block_size?2 output_dtype?2
DequantizePacked 29 r r format!3 output_dtype?2 shape!7
Det 11 r r
Div 1 rr r axis?2 broadcast?2 consumed_inputs?7
Div 6 rr r axis?2 broadcast?2
Div 7 rr r
Dropout 1 r ro consumed_inputs?7 is_test?2 ratio?1
Dropout 6 r ro is_test?2 ratio?1
Dropout 7 r ro ratio?1
Dropout 12 roo ro seed?2
DynamicQuantizeLinear 11 r rrr
Einsum 12 rv r equation!3
Elu 1 r r alpha?1 consumed_inputs?7
Elu 6 r r alpha?1
Equal 1 rr r axis?2 broadcast?2
Equal 7 rr r
Erf 9 r r
Exp 1 r r consumed_inputs?7
Exp 6 r r
Expand 8 rr r
Expm1 29 r r
EyeLike 9 r r dtype?2 k?2
Flatten 1 r r axis?2
Floor 1 r r consumed_inputs?7
Floor 6 r r
GRU 1 rrrooo or activation_alpha?6 activation_beta?6 activations?8 clip?1 direction?3 hidden_size?2 output_sequence?2
GRU 3 rrrooo oo activation_alpha?6 activation_beta?6 activations?8 clip?1 direction?3 hidden_size?2 linear_before_reset?2 output_sequence?2
GRU 7 rrrooo oo activation_alpha?6 activation_beta?6 activations?8 clip?1 direction?3 hidden_size?2 linear_before_reset?2
GRU 14 rrrooo oo activation_alpha?6 activation_beta?6 activations?8 clip?1 direction?3 hidden_size?2 layout?2 linear_before_reset?2
Gather 1 rr r axis?2
GatherElements 11 rr r axis?2
GatherND 11 rr r
GatherND 12 rr r batch_dims?2
GeGLU 29 rr r approximate?3
Gelu 20 r r approximate?3
Gemm 1 rrr r alpha?1 beta?1 broadcast?2 transA?2 transB?2
Gemm 7 rrr r alpha?1 beta?1 transA?2 transB?2
Gemm 11 rro r alpha?1 beta?1 transA?2 transB?2
GlobalAveragePool 1 r r
GlobalLpPool 1 r r p?1
GlobalLpPool 2 r r p?2
GlobalMaxPool 1 r r
Greater 1 rr r axis?2 broadcast?2
Greater 7 rr r
GreaterOrEqual 12 rr r
GridSample 16 rr r align_corners?2 mode?3 padding_mode?3
GroupNormalization 18 deprecated
GroupNormalization 21 rrr r epsilon?1 num_groups!2 stash_type?2
GroupedMatMul 29 rrro r transB?2
HammingWindow 17 r r output_datatype?2 periodic?2
HammingWindow 29 r r alpha?1 beta?1 output_datatype?2 periodic?2
HannWindow 17 r r output_datatype?2 periodic?2
HardSigmoid 1 r r alpha?1 beta?1 consumed_inputs?7
HardSigmoid 6 r r alpha?1 beta?1
HardSwish 14 r r
Hardmax 1 r r axis?2
Identity 1 r r
If 1 r rv else_branch!5 then_branch!5
ImageDecoder 20 r r pixel_format?3
InstanceNormalization 1 rrr r consumed_inputs?7 epsilon?1
InstanceNormalization 6 rrr r epsilon?1
IsInf 10 r r detect_negative?2 detect_positive?2
IsNaN 9 r r
LRN 1 r r alpha?1 beta?1 bias?1 size!2
LSTM 1 rrrooooo ooo activation_alpha?6 activation_beta?6 activations?8 clip?1 direction?3 hidden_size?2 input_forget?2 output_sequence?2
LSTM 7 rrrooooo ooo activation_alpha?6 activation_beta?6 activations?8 clip?1 direction?3 hidden_size?2 input_forget?2
LSTM 14 rrrooooo ooo activation_alpha?6 activation_beta?6 activations?8 clip?1 direction?3 hidden_size?2 input_forget?2 layout?2
LayerNormalization 17 rro roo axis?2 epsilon?1 stash_type?2
LeakyRelu 1 r r alpha?1 consumed_inputs?7
LeakyRelu 6 r r alpha?1
Less 1 rr r axis?2 broadcast?2
Less 7 rr r
LessOrEqual 12 rr r
LinearAttention 27 rrrooo rr chunk_size?2 kv_num_heads!2 q_num_heads!2 scale?1 update_rule?3
LinearAttention 29 rrrooo rro chunk_size?2 kv_num_heads!2 q_num_heads!2 scale?1 update_rule?3 v_num_heads?2
Log 1 r r consumed_inputs?7
Log 6 r r
Log1p 29 r r
LogCumSumExp 29 r r axis?2
LogSoftmax 1 r r axis?2
Loop 1 oorv rv body!5
Loop 11 oov rv body!5
LpNormalization 1 r r axis?2 p?2
LpPool 1 r r auto_pad?3 kernel_shape?7 p?1 pads?7 strides?7
LpPool 2 r r auto_pad?3 kernel_shape!7 p?2 pads?7 strides?7
LpPool 18 r r auto_pad?3 ceil_mode?2 dilations?7 kernel_shape!7 p?2 pads?7 strides?7
MatMul 1 rr r
MatMulInteger 10 rroo r
Max 1 rv r consumed_inputs?7
Max 6 rv r
MaxPool 1 r r auto_pad?3 kernel_shape!7 pads?7 strides?7
MaxPool 8 r ro auto_pad?3 kernel_shape!7 pads?7 storage_order?2 strides?7
MaxPool 10 r ro auto_pad?3 ceil_mode?2 dilations?7 kernel_shape!7 pads?7 storage_order?2 strides?7
MaxRoiPool 1 rr r pooled_shape!7 spatial_scale?1
MaxUnpool 9 rro r kernel_shape!7 pads?7 strides?7
Mean 1 rv r consumed_inputs?7
Mean 6 rv r
MeanVarianceNormalization 9 r r axes?7
MeanVarianceNormalization 29 r r axes?7 epsilon?1
MelWeightMatrix 17 rrrrr r output_datatype?2
Min 1 rv r consumed_inputs?7
Min 6 rv r
Mish 18 r r
Mod 10 rr r fmod?2
Mul 1 rr r axis?2 broadcast?2 consumed_inputs?7
Mul 6 rr r axis?2 broadcast?2
Mul 7 rr r
Multinomial 7 r r dtype?2 sample_size?2 seed?1
Neg 1 r r consumed_inputs?7
Neg 6 r r
NegativeLogLikelihoodLoss 12 rro r ignore_index?2 reduction?3
NonMaxSuppression 10 rrooo r center_point_box?2
NonZero 9 r r
Not 1 r r
OneHot 9 rrr r axis?2
Optional 15 o r type?13
OptionalGetElement 15 r r
OptionalHasElement 15 r r
OptionalHasElement 18 o r
Or 1 rr r axis?2 broadcast?2
Or 7 rr r
PRelu 1 rr r consumed_inputs?7
PRelu 6 rr r
Pack 29 r r axis?2 bits?2 group_size?2 output_type?2 radix?2
Pad 1 r r mode?3 paddings!7 value?1
Pad 2 r r mode?3 pads!7 value?1
Pad 11 rro r mode?3
Pad 18 rroo r mode?3
Pow 1 rr r axis?2 broadcast?2
Pow 7 rr r
QLinearConv 10 rrrrrrrro r auto_pad?3 dilations?7 group?2 kernel_shape?7 pads?7 strides?7
QLinearMatMul 10 rrrrrrrr r
QuantizeLinear 10 rro r
QuantizeLinear 13 rro r axis?2
QuantizeLinear 19 rro r axis?2 saturate?2
QuantizeLinear 21 rro r axis?2 block_size?2 output_dtype?2 saturate?2
QuantizeLinear 23 rro r axis?2 block_size?2 output_dtype?2 precision?2 saturate?2
RMSNormalization 23 rr r axis?2 epsilon?1 stash_type?2
RNN 1 rrrooo oo activation_alpha?6 activation_beta?6 activations?8 clip?1 direction?3 hidden_size?2 output_sequence?2
RNN 7 rrrooo oo activation_alpha?6 activation_beta?6 activations?8 clip?1 direction?3 hidden_size?2
RNN 14 rrrooo oo activation_alpha?6 activation_beta?6 activations?8 clip?1 direction?3 hidden_size?2 layout?2
RandomNormal 1 - r dtype?2 mean?1 scale?1 seed?1 shape!7
RandomNormalLike 1 r r dtype?2 mean?1 scale?1 seed?1
RandomUniform 1 - r dtype?2 high?1 low?1 seed?1 shape!7
RandomUniformLike 1 r r dtype?2 high?1 low?1 seed?1
Range 11 rrr r
Range 27 rrr r stash_type?2
Reciprocal 1 r r consumed_inputs?7
Reciprocal 6 r r
ReduceL1 1 r r axes?7 keepdims?2
ReduceL1 18 ro r keepdims?2 noop_with_empty_axes?2
ReduceL2 1 r r axes?7 keepdims?2
ReduceL2 18 ro r keepdims?2 noop_with_empty_axes?2
ReduceLogSum 1 r r axes?7 keepdims?2
ReduceLogSum 18 ro r keepdims?2 noop_with_empty_axes?2
ReduceLogSumExp 1 r r axes?7 keepdims?2
ReduceLogSumExp 18 ro r keepdims?2 noop_with_empty_axes?2
ReduceMax 1 r r axes?7 keepdims?2
ReduceMax 18 ro r keepdims?2 noop_with_empty_axes?2
ReduceMean 1 r r axes?7 keepdims?2
ReduceMean 18 ro r keepdims?2 noop_with_empty_axes?2
ReduceMin 1 r r axes?7 keepdims?2
ReduceMin 18 ro r keepdims?2 noop_with_empty_axes?2
ReduceProd 1 r r axes?7 keepdims?2
ReduceProd 18 ro r keepdims?2 noop_with_empty_axes?2
ReduceSum 1 r r axes?7 keepdims?2
ReduceSum 13 ro r keepdims?2 noop_with_empty_axes?2
ReduceSumSquare 1 r r axes?7 keepdims?2
ReduceSumSquare 18 ro r keepdims?2 noop_with_empty_axes?2
RegexFullMatch 20 r r pattern?3
Relu 1 r r consumed_inputs?7
Relu 6 r r
Reshape 1 r r consumed_inputs?7 shape?7
Reshape 5 rr r
Reshape 14 rr r allowzero?2
Resize 10 rr r mode?3
Resize 11 rrro r coordinate_transformation_mode?3 cubic_coeff_a?1 exclude_outside?2 extrapolation_value?1 mode?3 nearest_mode?3
Resize 13 rooo r coordinate_transformation_mode?3 cubic_coeff_a?1 exclude_outside?2 extrapolation_value?1 mode?3 nearest_mode?3
Resize 18 rooo r antialias?2 axes?7 coordinate_transformation_mode?3 cubic_coeff_a?1 exclude_outside?2 extrapolation_value?1 keep_aspect_ratio_policy?3 mode?3 nearest_mode?3
ReverseSequence 10 rr r batch_axis?2 time_axis?2
RoiAlign 10 rrr r mode?3 output_height?2 output_width?2 sampling_ratio?2 spatial_scale?1
RoiAlign 16 rrr r coordinate_transformation_mode?3 mode?3 output_height?2 output_width?2 sampling_ratio?2 spatial_scale?1
RotaryEmbedding 23 rrro r interleaved?2 num_heads?2 rotary_embedding_dim?2
Round 11 r r
STFT 17 rroo r onesided?2
Scan 8 orv rv body!5 directions?7 num_scan_inputs!2
Scan 9 rv rv body!5 num_scan_inputs!2 scan_input_axes?7 scan_input_directions?7 scan_output_axes?7 scan_output_directions?7
Scatter 9 rrr r axis?2
Scatter 11 deprecated
ScatterElements 11 rrr r axis?2
ScatterElements 16 rrr r axis?2 reduction?3
ScatterND 11 rrr r
ScatterND 16 rrr r reduction?3
Selu 1 r r alpha?1 consumed_inputs?7 gamma?1
Selu 6 r r alpha?1 gamma?1
SequenceAt 11 rr r
SequenceConstruct 11 rv r
SequenceEmpty 11 - r dtype?2
SequenceErase 11 ro r
SequenceInsert 11 rro r
SequenceLength 11 r r
SequenceMap 17 rv rv body!5
Shape 1 r r
Shape 15 r r end?2 start?2
Shrink 9 r r bias?1 lambd?1
Sigmoid 1 r r consumed_inputs?7
Sigmoid 6 r r
Sign 9 r r
Sin 7 r r
Sinh 9 r r
Size 1 r r
Slice 1 r r axes?7 ends!7 starts!7
Slice 10 rrroo r
Softmax 1 r r axis?2
SoftmaxCrossEntropyLoss 12 rro ro ignore_index?2 reduction?3
Softplus 1 r r
Softsign 1 r r
SpaceToDepth 1 r r blocksize!2
SpaceToDepth 28 r r blocksize!2 mode?3
Split 1 ro rv axis?2 split?7
Split 2 r rv axis?2 split?7
Split 13 ro rv axis?2
Split 18 ro rv axis?2 num_outputs?2
SplitToSequence 11 ro r axis?2 keepdims?2
Sqrt 1 r r consumed_inputs?7
Sqrt 6 r r
Squeeze 1 r r axes?7
Squeeze 13 ro r
StringConcat 20 rr r
StringNormalizer 10 r r case_change_action?3 is_case_sensitive?2 locale?3 stopwords?8
StringSplit 20 r rr delimiter?3 maxsplit?2
Sub 1 rr r axis?2 broadcast?2 consumed_inputs?7
Sub 6 rr r axis?2 broadcast?2
Sub 7 rr r
Sum 1 rv r consumed_inputs?7
Sum 6 rv r
SwiGLU 28 rr r alpha?1
Swish 24 r r alpha?1
Tan 7 r r
Tanh 1 r r consumed_inputs?7
Tanh 6 r r
TensorScatter 24 rro r axis?2 mode?3
TfIdfVectorizer 9 r r max_gram_length!2 max_skip_count!2 min_gram_length!2 mode!3 ngram_counts!7 ngram_indexes!7 pool_int64s?7 pool_strings?8 weights?6
ThresholdedRelu 10 r r alpha?1
Tile 1 rrr r
Tile 6 rr r
TopK 1 r rr axis?2 k!2
TopK 10 rr rr axis?2
TopK 11 rr rr axis?2 largest?2 sorted?2
Transpose 1 r r perm?7
Trilu 14 ro r upper?2
Unique 11 r rooo axis?2 sorted?2
Unpack 29 rr r axis?2 bits?2 group_size?2 radix?2
Unsqueeze 1 r r axes!7
Unsqueeze 13 rr r
Upsample 1 r r height_scale!1 mode?3 width_scale!1
Upsample 7 r r mode?3 scales!6
Upsample 9 rr r mode?3
Upsample 10 deprecated
Where 9 rrr r
Xor 1 rr r axis?2 broadcast?2
Xor 7 rr r
"""
