# Runs a compiler's command, and fails if ptxas would run the GEMM's products one at a time. ptxas
# reports that as information, which none of its options turns into an error.
messages=$("$@" 2>&1)
status=$?
[ -z "$messages" ] || printf '%s\n' "$messages" >&2
case $messages in
  *"wgmma.mma_async instructions are serialized"*)
    echo "flashloss: this nvcc would make the head's GEMM slow. Name another one in CUDACXX." >&2
    exit 1
    ;;
esac
exit $status
