// A pass plugin that makes the policy in InlinerSizeModel.h clang's inliner. build.sh builds it.
// LLVM's own MLInlineAdvisor computes the features, as it does for a policy in training.

#include "InlinerSizeModel.h"

#include "llvm/Analysis/InlineAdvisor.h"
#include "llvm/Analysis/InlineModelFeatureMaps.h"
#include "llvm/Analysis/MLInlineAdvisor.h"
#include "llvm/Analysis/ReleaseModeModelRunner.h"
#include "llvm/Config/llvm-config.h"
#include "llvm/IR/Module.h"
#include "llvm/Passes/PassBuilder.h"
#if __has_include("llvm/Plugins/PassPlugin.h")
#include "llvm/Plugins/PassPlugin.h"
#else
#include "llvm/Passes/PassPlugin.h"
#endif

using namespace llvm;
using mlcompopt::InlinerModel;

namespace {

// The advisor needs the module's analysis manager, which its factory isn't given. A ThinLTO link
// sets up and runs a pipeline on each of its threads.
thread_local ModuleAnalysisManager *CurrentMAM = nullptr;

std::unique_ptr<MLModelRunner> makeRunner(LLVMContext &Ctx,
                                          const std::vector<TensorSpec> &Offered) {
  // LLVM would leave an input that it doesn't know at zero, without a word.
  std::string Missing;
  for (const char *Name : InlinerModel::Features)
    if (none_of(Offered, [&](const TensorSpec &Spec) {
          return Spec.name() == Name && Spec.isElementType<int64_t>() &&
                 Spec.getElementCount() == 1;
        }))
      Missing += (Missing.empty() ? "" : ", ") + std::string(Name);
  if (!Missing.empty())
    Ctx.emitError("The policy needs features that this compiler lacks: " + Missing +
                  ". Use the compiler that it was trained with (" + InlinerModel::TrainedWith +
                  "), or train a policy with this one.");
  return std::make_unique<ReleaseModeModelRunner<InlinerModel>>(Ctx, Offered, DecisionName);
}

InlineAdvisor *makeAdvisor(Module &M, FunctionAnalysisManager &FAM, InlineParams Params,
                           InlineContext IC) {
  StringRef Source = M.getSourceFileName();
  if (InlinerModel::SkipsC && (Source.ends_with(".c") || Source.ends_with(".i")))
    return new DefaultInlineAdvisor(M, FAM, Params, IC);
  // Asked only under -ml-inliner-skip-policy, for the callers that the policy is to leave alone.
  auto AskHeuristic = [&M, &FAM, Params, IC](CallBase &Call) {
    DefaultInlineAdvisor Heuristic(M, FAM, Params, IC);
    auto Advice = Heuristic.getAdvice(Call);
    Advice->recordUnattemptedInlining();
    return Advice->isInliningRecommended();
  };
#if LLVM_VERSION_MAJOR >= 22
  auto Runner = [&M](const std::vector<TensorSpec> &Offered) {
    return makeRunner(M.getContext(), Offered);
  };
#else
  auto Runner = makeRunner(M.getContext(), FeatureMap);
#endif
  return new MLInlineAdvisor(M, *CurrentMAM, std::move(Runner), AskHeuristic);
}

void registerCallbacks(PassBuilder &Builder) {
  Builder.registerAnalysisRegistrationCallback([](ModuleAnalysisManager &MAM) {
    CurrentMAM = &MAM;
    MAM.registerPass([] { return PluginInlineAdvisorAnalysis(makeAdvisor); });
  });
}

} // namespace

extern "C" PassPluginLibraryInfo llvmGetPassPluginInfo() {
  return {LLVM_PLUGIN_API_VERSION, "mlcompopt", LLVM_VERSION_STRING, registerCallbacks};
}
