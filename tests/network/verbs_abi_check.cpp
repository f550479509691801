// Compiles only if the engine's own declarations agree with libibverbs' header.
#include <infiniband/verbs.h>

#include <cstddef>

#include "transport/rdma/verbs_abi.h"

using namespace elastic::verbs;

#define FIELD(Ours, ours, Theirs, theirs)                           \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(static_cast<Ours*>(nullptr)->ours) ==        \
                    sizeof(static_cast<Theirs*>(nullptr)->theirs))
#define VALUE(ours, theirs) static_assert(static_cast<int>(ours) == static_cast<int>(theirs))

static_assert(sizeof(Completion) == sizeof(ibv_wc) && sizeof(Span) == sizeof(ibv_sge));
static_assert(sizeof(SendRequest) == sizeof(ibv_send_wr));
static_assert(sizeof(ReceiveRequest) == sizeof(ibv_recv_wr));
static_assert(sizeof(QueuePairShape) == sizeof(ibv_qp_init_attr));
static_assert(sizeof(Attributes) == sizeof(ibv_qp_attr));
static_assert(sizeof(PortAttributes) >= sizeof(ibv_port_attr));

FIELD(Channel, fd, ibv_comp_channel, fd);
FIELD(QueuePair, number, ibv_qp, qp_num);
FIELD(Memory, local_key, ibv_mr, lkey);
FIELD(Memory, remote_key, ibv_mr, rkey);
FIELD(Completion, id, ibv_wc, wr_id);
FIELD(Completion, status, ibv_wc, status);
FIELD(Completion, bytes, ibv_wc, byte_len);
FIELD(Completion, immediate, ibv_wc, imm_data);
FIELD(Span, address, ibv_sge, addr);
FIELD(Span, bytes, ibv_sge, length);
FIELD(Span, key, ibv_sge, lkey);
FIELD(SendRequest, id, ibv_send_wr, wr_id);
FIELD(SendRequest, next, ibv_send_wr, next);
FIELD(SendRequest, spans, ibv_send_wr, sg_list);
FIELD(SendRequest, span_count, ibv_send_wr, num_sge);
FIELD(SendRequest, opcode, ibv_send_wr, opcode);
FIELD(SendRequest, flags, ibv_send_wr, send_flags);
FIELD(SendRequest, immediate, ibv_send_wr, imm_data);
FIELD(SendRequest, remote_address, ibv_send_wr, wr.rdma.remote_addr);
FIELD(SendRequest, remote_key, ibv_send_wr, wr.rdma.rkey);
FIELD(ReceiveRequest, id, ibv_recv_wr, wr_id);
FIELD(ReceiveRequest, next, ibv_recv_wr, next);
FIELD(ReceiveRequest, spans, ibv_recv_wr, sg_list);
FIELD(ReceiveRequest, span_count, ibv_recv_wr, num_sge);
FIELD(Context, poll, ibv_context, ops.poll_cq);
FIELD(Context, request_event, ibv_context, ops.req_notify_cq);
FIELD(Context, post_send, ibv_context, ops.post_send);
FIELD(Context, post_receive, ibv_context, ops.post_recv);
FIELD(Capacity, sends, ibv_qp_cap, max_send_wr);
FIELD(Capacity, receives, ibv_qp_cap, max_recv_wr);
FIELD(Capacity, send_spans, ibv_qp_cap, max_send_sge);
FIELD(Capacity, receive_spans, ibv_qp_cap, max_recv_sge);
FIELD(QueuePairShape, send_completions, ibv_qp_init_attr, send_cq);
FIELD(QueuePairShape, receive_completions, ibv_qp_init_attr, recv_cq);
FIELD(QueuePairShape, capacity, ibv_qp_init_attr, cap);
FIELD(QueuePairShape, type, ibv_qp_init_attr, qp_type);
FIELD(Route, global.peer_gid, ibv_ah_attr, grh.dgid);
FIELD(Route, global.gid_index, ibv_ah_attr, grh.sgid_index);
FIELD(Route, global.hop_limit, ibv_ah_attr, grh.hop_limit);
FIELD(Route, global.traffic_class, ibv_ah_attr, grh.traffic_class);
FIELD(Route, peer_lid, ibv_ah_attr, dlid);
FIELD(Route, service_level, ibv_ah_attr, sl);
FIELD(Route, is_global, ibv_ah_attr, is_global);
FIELD(Route, port, ibv_ah_attr, port_num);
FIELD(Attributes, state, ibv_qp_attr, qp_state);
FIELD(Attributes, mtu, ibv_qp_attr, path_mtu);
FIELD(Attributes, receive_sequence, ibv_qp_attr, rq_psn);
FIELD(Attributes, send_sequence, ibv_qp_attr, sq_psn);
FIELD(Attributes, peer_number, ibv_qp_attr, dest_qp_num);
FIELD(Attributes, access, ibv_qp_attr, qp_access_flags);
FIELD(Attributes, route, ibv_qp_attr, ah_attr);
FIELD(Attributes, partition, ibv_qp_attr, pkey_index);
FIELD(Attributes, reads_out, ibv_qp_attr, max_rd_atomic);
FIELD(Attributes, reads_in, ibv_qp_attr, max_dest_rd_atomic);
FIELD(Attributes, not_ready_timer, ibv_qp_attr, min_rnr_timer);
FIELD(Attributes, port, ibv_qp_attr, port_num);
FIELD(Attributes, timeout, ibv_qp_attr, timeout);
FIELD(Attributes, retries, ibv_qp_attr, retry_cnt);
FIELD(Attributes, not_ready_retries, ibv_qp_attr, rnr_retry);
FIELD(PortAttributes, mtu, ibv_port_attr, active_mtu);
FIELD(PortAttributes, lid, ibv_port_attr, lid);
FIELD(PortAttributes, flags, ibv_port_attr, flags);

VALUE(kLocalWrite, IBV_ACCESS_LOCAL_WRITE);
VALUE(kRemoteWrite, IBV_ACCESS_REMOTE_WRITE);
VALUE(kRemoteRead, IBV_ACCESS_REMOTE_READ);
VALUE(kRead, IBV_WR_RDMA_READ);
VALUE(kRelaxedOrdering, IBV_ACCESS_RELAXED_ORDERING);
VALUE(kReliableConnection, IBV_QPT_RC);
VALUE(kAfterReads, IBV_SEND_FENCE);
VALUE(kSignalled, IBV_SEND_SIGNALED);
VALUE(kPortNeedsGid, IBV_QPF_GRH_REQUIRED);
VALUE(kWrite, IBV_WR_RDMA_WRITE);
VALUE(kWriteWithImmediate, IBV_WR_RDMA_WRITE_WITH_IMM);
VALUE(kInit, IBV_QPS_INIT);
VALUE(kReadyToReceive, IBV_QPS_RTR);
VALUE(kReadyToSend, IBV_QPS_RTS);
VALUE(kError, IBV_QPS_ERR);
VALUE(kState, IBV_QP_STATE);
VALUE(kAccess, IBV_QP_ACCESS_FLAGS);
VALUE(kPartition, IBV_QP_PKEY_INDEX);
VALUE(kPort, IBV_QP_PORT);
VALUE(kRoute, IBV_QP_AV);
VALUE(kMtu, IBV_QP_PATH_MTU);
VALUE(kTimeout, IBV_QP_TIMEOUT);
VALUE(kRetries, IBV_QP_RETRY_CNT);
VALUE(kNotReadyRetries, IBV_QP_RNR_RETRY);
VALUE(kReceiveSequence, IBV_QP_RQ_PSN);
VALUE(kReadsOut, IBV_QP_MAX_QP_RD_ATOMIC);
VALUE(kNotReadyTimer, IBV_QP_MIN_RNR_TIMER);
VALUE(kSendSequence, IBV_QP_SQ_PSN);
VALUE(kReadsIn, IBV_QP_MAX_DEST_RD_ATOMIC);
VALUE(kPeerNumber, IBV_QP_DEST_QPN);
